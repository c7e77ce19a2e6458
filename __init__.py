"""The public names of the installed package. In a checkout, `import rteafor` finds rteafor.py."""

if __package__:
    from .rteafor import Loss, mask_tokens, rteafor_loss

    __all__ = ["Loss", "mask_tokens", "rteafor_loss"]
