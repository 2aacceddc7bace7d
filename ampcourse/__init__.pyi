"""The public names. Editors read this list, and so does __init__.py."""

from . import amp as amp
from . import data as data
from . import models as models
from . import plots as plots
from ._containers import register_container as register_container
from .amp import convert_to_apex_amp as convert_to_apex_amp
from .doctor.api.diagnosis import diagnose as diagnose
from .doctor.api.watching import watch as watch
from .doctor.report import Finding as Finding
from .doctor.report import Report as Report
from .emulation.stand_in.refusals import NeedsGPUError as NeedsGPUError
from .emulation.switch import emulate_gpu as emulate_gpu
from .guard.guard import Guard as Guard
from .integrations.fitting import fit as fit
from .numerics.formats import FloatFormat as FloatFormat
from .numerics.formats import float_format as float_format
from .numerics.quantisers import Quantised as Quantised
from .numerics.quantisers import nf4_values as nf4_values
from .numerics.quantisers import quantise as quantise
from .numerics.ranges import range_stats as range_stats
from .numerics.rounding import round_to as round_to
from .planning.audit import audit as audit
from .planning.memory import estimate_memory as estimate_memory
from .precision.conversion import half_with_float_norms as half_with_float_norms
from .precision.errors import LossScaleError as LossScaleError
from .precision.errors import NonFiniteError as NonFiniteError
from .precision.low_precision_weights import KahanUpdates as KahanUpdates
from .precision.low_precision_weights import StochasticUpdates as StochasticUpdates
from .precision.masters import MasterWeights as MasterWeights
from .precision.plans import load_plan as load_plan
from .precision.plans import precision_plan as precision_plan
from .precision.plans import save_plan as save_plan
from .precision.plans import set_precision as set_precision
from .precision.torch_amp import TorchAMPLoss as TorchAMPLoss
from .precision.torch_amp import TorchAMPModel as TorchAMPModel
from .precision.torch_amp import TorchAMPOptimizer as TorchAMPOptimizer
from .precision.torch_amp import convert_to_torch_amp as convert_to_torch_amp
from .tracing.type_table import precision_table as precision_table
from .training.checkpoints import CheckpointError as CheckpointError
from .training.launch import RankError as RankError
from .training.launch import run_on_ranks as run_on_ranks
from .training.runner import SupervisedRunner as SupervisedRunner

__version__: str
