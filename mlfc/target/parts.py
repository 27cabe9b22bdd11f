"""Finds the Cortex-M core of a chip or a board from its name."""

import re

# How the names of each core's families start, in lower case and without separators.
_FAMILIES = {
    "cortex-m0": r"stm32f0|nrf51|lpc11[0-4]|xmc1",
    "cortex-m0plus": (
        r"stm32([cglu]0|wb0|wl3)|rp2040|(at)?sam(c2|d[0-2]|l2)|lpc8|mkl|mspm0|efm32[hz]g"
    ),
    "cortex-m23": r"(at)?saml1|(r7f|r)a2|gd32e23",
    "cortex-m3": r"stm32(f[12]|l1)|(at)?sam3|lpc1[3578]|gd32f[12]",
    "cortex-m4": (
        r"stm32(f[34]|[gl]4|wb[135]|wl[5e])|nrf52|(at)?sam(4|[deg]5)|lpc(4[03]|54)|mk[1-8]\d"
        r"|gd32f[34]|efm32(wg|pg1|gg1[12])|efr32[bfm]g1|apollo[234]|max(7800|326[5-9])|cy8c6|psoc6"
        r"|xmc4|tm4c|msp432|cxd5602|(r7f|r)a(4[mw]1|6m[1-3])|mps2an386"
    ),
    "cortex-m7": r"stm32[fh]7|(at)?sam[esv]7|m?imxrt1|gd32h7|mps2an500",
    "cortex-m33": (
        r"stm32(h5|l5|u[35]|wba)|nrf(53|54|91)|rp235|lpc55|m?imxrt[567]|mcxn|efr32[bfm]g2|efm32pg2"
        r"|(r7f|r)a(4m[23]|6m[45]|[46]e)|gd32[ew]5|mps2an5(05|21)"
    ),
    "cortex-m55": r"stm32n6|apollo5|mps3an547|corstone300",
    "cortex-m85": r"(r7f|r)a8|corstone31[05]",
}


def core_of(name: str) -> str | None:
    """The core of a part such as `stm32f407`, or that a name such as `cortex-m4f` stands for."""
    plain = re.sub(r"[-_. ]", "", name.lower())
    # Vendors add an F to the name of a core that has a floating-point unit.
    if core := re.fullmatch(r"(?:arm)?cortexm(4|7|33|55|85)f", plain):
        return f"cortex-m{core[1]}"
    return next((core for core, start in _FAMILIES.items() if re.match(start, plain)), None)
