"""Two completions, or one and a reference's logits: where they part, and how far they agree.

1. `candidates` gives each side's tokens one kind of name, and `reference` makes a side of logits.
2. `agreement` lines the candidates up, as far as the texts agree, and measures them.
3. `limits` says how much of that is noise, and `parting` why the texts went on differently.
"""
