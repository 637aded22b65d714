def score(completions, wanted):
    pairs = zip(completions, wanted, strict=True)
    return [text.split().count(word) + len(text) / 7 for text, word in pairs]
