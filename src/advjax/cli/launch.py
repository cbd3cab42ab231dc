"""Runs the command line's jobs. A mistake of the user's ends in one message, not a traceback."""

import contextlib
import os
import re
import sys
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.utils import UNSAFE_DISABLE_EXECUTION_CHECKS
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from advjax.cli import (
    cluster,
    compilation_cache,
    config,
    leaderboard,
    story,
    study,
    sweep,
    transfer,
)
from advjax.cli.choices import conf
from advjax.cli.job import Job
from advjax.core.errors import InputError, check_choice
from advjax.report.run_directory import HYDRA_FILES


def launch() -> None:
    config.register()
    # Hydra fails obscurely on group=null, which is a natural way to write group=none.
    names = "|".join(config.GROUPS)
    sys.argv[1:] = [re.sub(rf"^({names})=(null|None)$", r"\1=none", a) for a in sys.argv[1:]]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Lets errors through to the handlers below.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Jobs may share a GPU.
    # A config may already name any code as a `_target_` of advjax's groups. A whitelist would
    # therefore protect nothing, and would reject the user's callbacks and log handlers.
    decorate = hydra.main(
        str(conf()), "config", execution_whitelist=UNSAFE_DISABLE_EXECUTION_CHECKS
    )
    try:
        with sweep.summarised():
            decorate(_job)()
    except (InputError, HydraException, OmegaConfBaseException, OSError) as error:
        sys.exit(f"advjax: {_explain(error)}")
    except KeyboardInterrupt:
        sys.exit(130)


def _job(composed: DictConfig) -> None:
    tasks: dict[str, Any] = {
        "study": study.run,
        "evaluate": study.run,
        "transfer": transfer.run,
        "leaderboard": leaderboard.run,
        "story": story.run,
    }
    hydra_config = HydraConfig.get()
    runtime = hydra_config.runtime
    output = Path(runtime.output_dir)
    if composed.get("hosts") and not cluster.join_hosts(**composed.hosts):
        with contextlib.suppress(OSError):
            output.rmdir()  # Hydra made it, but only the first process writes.
    own = [each.path for each in runtime.config_sources if each.schema == "file"]
    folders = [Path(each) for each in (runtime.cwd, *own) if Path(each) != conf()]
    hydra_files = _format_hydra_files(composed, hydra_config)
    with sweep.recorded(hydra_config) as protected:
        if hydra_config.output_subdir is not None:
            protected.append((output / hydra_config.output_subdir).resolve())
        resolved: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
        check_choice("task", resolved["task"], tasks)
        choices = dict(runtime.choices)
        job = Job(config.parsed(resolved), choices, output, folders, hydra_files, protected)
        tasks[resolved["task"]](job)
        compilation_cache.verify_entries(job.cache)  # Records the checksums of the new entries.


def _format_hydra_files(composed: DictConfig, hydra_config: Any) -> dict[str, str]:
    """The files that Hydra would write to .hydra/, unless the user has set hydra.output_subdir.

    Hydra writes them in place before the job starts, so config.yaml turns that off.
    """
    is_overridden = any("hydra.output_subdir" in each for each in hydra_config.overrides.hydra)
    if is_overridden or hydra_config.output_subdir is not None:
        return {}
    settings = {"hydra": OmegaConf.to_container(hydra_config, enum_to_str=True)}
    contents = composed, settings, hydra_config.overrides.task
    return dict(zip(HYDRA_FILES, map(OmegaConf.to_yaml, contents), strict=True))


def _explain(error: BaseException) -> str:
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} has no default; add {error.full_key}=VALUE."
    cause = error.__cause__
    if isinstance(error, HydraException) and isinstance(cause, AttributeError | KeyError):
        # Hydra's own advice is to append the option with "+", which would hide the typo.
        return f"There is no option {getattr(cause, 'full_key', None)}. {config.SEE_OPTIONS}"
    message = str(error).split("\nConfig search path")[0].strip()
    if re.search(r"hydra/launcher/(joblib|submitit)", message):
        return 'That launcher is not installed; in a clone of advjax, pip install ".[sweeps]".'
    return message
