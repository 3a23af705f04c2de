"""`opegym oful`."""

from typing import Annotated, Any

import numpy as np
import typer

from opegym import bandits
from opegym.cli import flags, inputs
from opegym.cli.output import say, say_facts, say_json
from opegym.cli.paths import check_outputs
from opegym_core.errors import OpegymError
from opegym_core.progress import progress
from opegym_envs import ENVIRONMENTS

_LEARNING: flags.Flags = {
    "constraints": (str, "soft (the default), estimated, known, naive or none."),
    "behavior": (str, "The old logger's name, if it can be queried; in replay also 'logged'."),
    "observed": (int, "Use only this many of the log's features."),
    "matrices": (str, "For 'known': a .npy file of shape (arms, observed, features)."),
    "restart": (bool, "For 'estimated': forget the online data at each epoch."),
    "thompson": (bool, "Explore by sampling instead of by optimism."),
    "alpha": (float, "The scale of the bonus. Default 0.25."),
    "delta": (float, "The confidence set's failure rate. Default 0.05."),
    "noise": (float, "The reward's standard deviation. By default it is estimated."),
    "floor": (float, "For replay: the logger's least probability of any arm."),
}


@flags.with_flags(reading=flags.READING, learning=_LEARNING)
def oful(
    reading: dict[str, Any],
    learning: dict[str, Any],
    path: Annotated[
        str, typer.Argument(metavar="LOG", help="The old log, with the first features only.")
    ],
    environment: Annotated[
        str | None, typer.Option("--env", help="A Gymnasium id. By default, the log's own.")
    ] = None,
    settings: flags.Settings = None,
    replay: Annotated[
        str | None, typer.Option(metavar="LOG", help="Replay this log, which has all features.")
    ] = None,
    replay_observation: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="The replayed log's feature columns.")
    ] = None,
    rounds: Annotated[
        int | None, typer.Option(help="By default 10,000, or all that a replay supports.")
    ] = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same run.")] = 0,
    save: Annotated[
        str | None, typer.Option(metavar="FILE", help="Save the learner's state.")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    check_outputs([save], inputs=[path, replay, learning.get("matrices")])
    log = inputs.open_log(path, {**reading, "propensity": False})
    if "matrices" in learning:
        try:
            learning["matrices"] = np.load(learning["matrices"], allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            raise OpegymError(f"Cannot read the matrices: {error}") from error
    online: Any
    if replay is not None and environment is None:
        online = inputs.open_log(
            replay, reading | ({"observation": replay_observation} if replay_observation else {})
        )
    elif replay is None and (environment or log.info.environment in ENVIRONMENTS):
        own = {} if environment else log.info.environment_keywords or {}
        online = inputs.make_env(
            environment or str(log.info.environment), {**own, **flags.keywords(settings)}
        )
        rounds = 10_000 if rounds is None else rounds
    else:
        raise OpegymError("Give one of --env ID and --replay LOG.")
    run = bandits.run_tracked(
        log, online, rounds, seed, learning, lambda steps: progress(steps, "Learning")
    )
    if save is not None:
        run.learner.save(save)
    if as_json:
        say_json(run.to_dict())
    else:
        say_facts(("learner", learning.get("constraints", "soft")), run.to_dict())
        if save is not None:
            say(f"Saved {save}")
