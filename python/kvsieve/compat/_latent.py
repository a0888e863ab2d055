"""What the shims over attention share: its sizes, and the refusal of options that it lacks."""

LATENT_DIM = 512
ROPE_DIM = 64
KEY_DIM = LATENT_DIM + ROPE_DIM


def refuse(call: str, reason: str, **options: object) -> None:
    """Raises for the first option that is given."""
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"{call}: {name} is given, expected None: {reason}")
