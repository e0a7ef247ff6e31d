"""The rules. Each is called as `rule(step, rival)`, with None for a step alone, and yields `Finding`s.

A finding names its evidence and the microseconds at stake. With no evidence, a rule says nothing. host.py is
about what keeps the GPU idle, operators.py about torch's operators, and rivals.py about a whole call beside
another. Inside a kernel, measured.py reads what was counted, code.py the machine code, and shapes.py the
launch. forms.py has the rule's type, and two decorators that spare most rules from dealing with the rival.
"""

from slowcase.explaining.finding import Tier
from slowcase.explaining.rules import code, host, measured, operators, rivals, shapes
from slowcase.explaining.rules.forms import Rule

# In the order in which they run: an operation is blamed once, by the first rule that takes it.
RULES: tuple[tuple[Tier, Rule], ...] = (
    (Tier.UNEQUAL, rivals.on_the_host),
    (Tier.UNEQUAL, rivals.unequal_precision),
    (Tier.TRACED, host.compiling),
    (Tier.TRACED, host.allocator_churn),
    (Tier.TRACED, host.host_code),
    (Tier.TRACED, host.pageable_copies),
    (Tier.TRACED, host.synchronization),
    (Tier.TRACED, host.launch_bound),
    (Tier.TRACED, operators.unfused_attention),
    (Tier.TRACED, operators.lost_alignment),
    (Tier.TRACED, operators.tensor_cores_unused),
    (Tier.TRACED, operators.layout_conversions),
    (Tier.GENERAL, rivals.more_passes),
    (Tier.GENERAL, operators.memory_bound_chains),
    (Tier.TRACED, operators.strided_operands),
    (Tier.TRACED, rivals.hidden_copy),
    (Tier.LIKELY, rivals.served_by_the_cache),
    (Tier.COUNTED, code.rearranged_operands),
    (Tier.COUNTED, code.swap_loop),
    (Tier.COUNTED, measured.symptoms),
    (Tier.COUNTED, code.duplicates),
    (Tier.COUNTED, shapes.idle_sms),
    (Tier.IN_THE_CODE, code.no_tensor_cores),
    (Tier.IN_THE_CODE, code.fp64),
    (Tier.IN_THE_CODE, code.spills),
    (Tier.IN_THE_CODE, code.only_atomics),
    (Tier.IN_THE_CODE, code.integer_division),
    (Tier.INFERRED, code.unpadded_rows),
    (Tier.LIKELY, shapes.low_occupancy),
    (Tier.LAST_RESORT, code.narrow_loads),
    (Tier.GENERAL, operators.far_from_the_ceiling),
)
