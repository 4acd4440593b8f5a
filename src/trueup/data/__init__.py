"""From files and hub datasets, through rows, to groups of tokens."""
