"""Prints the device that `make check-gpu` will check. It fails if torch cannot use the card.

    python -m bench.card

A run would go on with the CPU. The check must not, or it would pass with the card unchecked.
"""

from rteafor import UserError
from rteafor.support import sizing
from rteafor.support.messages import as_command


@as_command()
def main() -> None:
    fault = sizing.idle_card()
    if fault:
        raise UserError(fault)
    print(sizing.choose_device(None))


if __name__ == "__main__":
    main()
