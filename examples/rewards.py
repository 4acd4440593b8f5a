"""A reward of your own. It has the signature that TRL's have."""


def brevity(completion_ids, **columns):
    """1 for a reply of one token, falling to 0 at 25."""
    return [max(0.0, 1 - (len(ids) - 1) / 24) for ids in completion_ids]
