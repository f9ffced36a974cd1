from draftwood.tree import Candidates, Source, TokenTree


def random_candidates(rng, size, root=0, vocab_size=5):
    tokens, parents, worths = [root], [-1], [1.0]
    while len(tokens) < size:
        parent, token = rng.randrange(len(tokens)), rng.randrange(vocab_size)
        if (parent, token) not in zip(parents, tokens, strict=True):
            tokens.append(token)
            parents.append(parent)
            worths.append(worths[parent] * rng.uniform(0.1, 0.99))
    return Candidates(
        TokenTree(tuple(tokens), tuple(parents), (Source.TARGET, *[Source.MODEL] * (size - 1))), tuple(worths)
    )
