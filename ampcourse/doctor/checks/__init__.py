"""One file for each kind of harm. docs/adding-a-cause.md says how to write another."""

from ampcourse.doctor.checks.answers import CoarseAnswers
from ampcourse.doctor.checks.base import Check
from ampcourse.doctor.checks.damaged_samples import DamagedSamples
from ampcourse.doctor.checks.divergence import Divergence
from ampcourse.doctor.checks.dtype_error import DtypeError
from ampcourse.doctor.checks.ignored_labels import IgnoredLabels
from ampcourse.doctor.checks.lost_resolution import LostResolution
from ampcourse.doctor.checks.lost_update import LostUpdate
from ampcourse.doctor.checks.nonfinite import NonFinite
from ampcourse.doctor.checks.poisoned_state import PoisonedState
from ampcourse.doctor.checks.refusals import Refusals
from ampcourse.doctor.checks.scale_collapse import ScaleCollapse
from ampcourse.doctor.checks.scaler_misuse import ScalerMisuse
from ampcourse.doctor.checks.stale_cache import StaleCache
from ampcourse.doctor.checks.wrong_gradients import WrongGradients
from ampcourse.doctor.checks.wrong_values import WrongValues

# No check knows of another, so their order does not matter.
CHECKS: tuple[type[Check], ...] = (
    NonFinite,
    WrongValues,
    WrongGradients,
    DamagedSamples,
    LostResolution,
    CoarseAnswers,
    LostUpdate,
    PoisonedState,
    StaleCache,
    DtypeError,
    Refusals,
    IgnoredLabels,
    ScalerMisuse,
    ScaleCollapse,
    Divergence,
)
