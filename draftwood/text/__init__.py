"""Between text and tokens: the tokenizer, chat templates, incremental detokenizing and stop strings."""
