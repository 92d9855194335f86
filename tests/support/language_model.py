"""A GPT-2 small enough for the tests of the fine-tuning examples."""


def saved_gpt2(folder):
    """The examples' arguments that load it from `folder`."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    vocabulary = {byte: i for i, byte in enumerate(sorted(ByteLevel.alphabet()))}
    GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    config = GPT2Config(vocab_size=257, n_positions=32, n_embd=16, n_layer=1, n_head=2)
    GPT2LMHeadModel(config).save_pretrained(folder)
    return ["--model", str(folder)]
