"""Finds left operands of Hopper's matrix unit whose registers are written too soon."""

import re

_PRODUCT = re.compile(r"wgmma\.mma_async\S*\s*\{[^}]*\},\s*\{([^}]*)\}")
_WAIT = re.compile(r"wgmma\.wait_group\S*\s+(\d+)")
_WRITE = re.compile(r"^(?:@\S+\s+)?(?!st\.|stmatrix|cp\.|mbarrier|bar)[a-z]\S*\s+(\{[^}]*\}|%\w+)")
_REGISTER = re.compile(r"%\w+")
_MACHINE_PRODUCT = re.compile(r"HGMMA\S* R\d+, (R\d+), gdesc\[\w+\](\.tnspB)?")


def overwritten_operands(ptx):
    """Each loop is followed twice, so that one turn's products meet the next turn's writes."""
    code = re.sub(r"//.*|\.loc\s.*|\.pragma.*", "", ptx)
    statements = [each.strip(" \t{}") for each in re.split(r"[;\n]", code)]
    places = {statement[:-1]: place for place, statement in enumerate(statements)}
    found = set()
    for end, statement in enumerate(statements):
        jump = re.search(r"\bbra\S*\s+(\S+)", statement)
        if jump and places.get(jump[1], end) < end:
            found |= _overwritten(2 * statements[places[jump[1]] : end])
    return found


def shared_operands(sass):
    """Registers that hold both Q and the softmax's weights in one group of warps.

    Only the product with V is transposed. Each group's code begins by setting its count of registers.
    """
    products = [_MACHINE_PRODUCT.findall(code) for code in sass.split("USETMAXREG")]
    assert any(products), "no product takes its left operand from registers"
    found = set()
    for group in products:
        queries = {register for register, transposed in group if not transposed}
        found |= queries & {register for register, transposed in group if transposed}
    return found


def _overwritten(statements):
    groups, uncommitted, found = [], set(), set()
    for statement in statements:
        if product := _PRODUCT.search(statement):
            uncommitted |= set(_REGISTER.findall(product[1]))
        elif "wgmma.commit_group" in statement:
            groups.append(uncommitted)
            uncommitted = set()
        elif wait := _WAIT.search(statement):
            groups = groups[max(0, len(groups) - int(wait[1])) :]
        elif write := _WRITE.search(statement):
            found |= set(_REGISTER.findall(write[1])) & uncommitted.union(*groups)
    return found
