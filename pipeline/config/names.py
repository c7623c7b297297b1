"""What the names in a config mean: an earlier stage, a column of the input, or `query`."""

import difflib
from collections.abc import Collection, Iterator, Sequence

from stepline.config.schema import Config
from stepline.errors import SetupError
from stepline.ipc.settings import StageSettings

QUERY = "query"


def reads_of(stages: Sequence[StageSettings], i: int) -> dict[str, int | None]:
    """What stage `i` reads: each name with its stage's number, or with None for the query or a column."""
    reads = stages[i].reads
    if reads is not None:
        return {name: stage_named(stages, name) for name in ([reads] if isinstance(reads, str) else reads)}
    if "input" not in stages[i].prompt_names:
        return {}
    return {stages[i - 1].label: i - 1} if i else {QUERY: None}


def stage_named(stages: Sequence[StageSettings], name: str) -> int | None:
    return next((i for i, stage in enumerate(stages) if stage.label == name), None)


def uses(config: Config) -> Iterator[tuple[int, str, str]]:
    """Each name that a stage's settings spell out: the stage's number, the key and the name."""
    for i, stage in enumerate(config.stages):
        for name in reads_of(config.stages, i) if stage.reads is not None else ():
            yield i, "reads", name
        for name in stage.names:
            yield i, "generate" if name not in stage.prompt_names else "prompt" if stage.prompt else "system", name


def carried_stages(config: Config) -> dict[str, int]:
    """The stages whose values a result carries beside `output`: those in `columns`, saved, or read by no other."""
    stages, asked = config.stages, config.columns
    read = {producer for i in range(len(stages)) for producer in reads_of(stages, i).values()}
    read |= {stage_named(stages, name) for _, _, name in uses(config)}
    return {
        stage.label: i
        for i, stage in enumerate(stages)
        if stage.label in asked or (i < len(stages) - 1 and (stage.save or i not in read))
    }


def check_names(config: Config) -> None:
    """Refuse a name that means two stages, or one that does not come earlier. Any other may be a column."""
    labels = [stage.label for stage in config.stages]
    for i, stage in reversed(list(enumerate(config.stages))):
        if stage.name and labels.count(stage.name) > 1:
            raise SetupError(f"{config.locate(i, 'name')}two stages are called {stage.name}; give each its own name")
    for i, key, name in uses(config):
        where = f"{config.locate(i, key)}{labels[i]}: {key} names {name}"
        if labels.count(name) + (name == QUERY) > 1:
            raise SetupError(f"{where}, which means two things; give each stage a name of its own, other than query")
        if name in labels[i:]:
            which = "the stage itself" if labels[i] == name else "a later stage"
            raise SetupError(f"{where}, which is {which}. A stage reads only earlier ones, so that there is no cycle")
    for name, i in carried_stages(config).items():
        if labels.count(name) > 1 or name in ("id", "output", "error", "truncated"):
            raise SetupError(
                f"{config.locate(i, 'name')}results carry the value of the stage {name}, and that name is taken; "
                "give the stage another name:"
            )
    for i, stage in enumerate(config.stages):
        if stage.via and set(reads_of(config.stages, i).values()) <= {None}:
            raise SetupError(
                f"{config.locate(i, 'via')}{stage.label}: via says what comes from an earlier stage, "
                "and there is none among what it reads; remove it"
            )
        if stage.save and stage.save in [earlier.save for earlier in config.stages[:i]]:
            raise SetupError(f"{config.locate(i, 'save')}{stage.label}: an earlier stage has this save; choose another")


def check_columns(config: Config, columns: Collection[str], source: str) -> None:
    """Given the input's columns, refuse a name that means nothing, or both a column and something else."""
    labels = [stage.label for stage in config.stages]
    for i, key, name in uses(config):
        where = f"{config.locate(i, key)}{labels[i]}: {key} names {name}"
        is_ours = name in labels or name == QUERY
        if is_ours and name in columns and not name == config.fields.input == QUERY:
            meaning = "a stage" if name in labels else "the record's own input"
            raise SetupError(f"{where}, which is both {meaning} and a column of {source}; rename one of them")
        if not is_ours and name not in columns:
            known = [QUERY, *labels[:i], *columns]
            close = difflib.get_close_matches(name, known, n=1)
            way_out = f"did you mean {close[0]}?" if close else f"the names here are {', '.join(known[:30])}."
            if key in ("prompt", "system"):
                way_out += f" For those very characters in a prompt, write {{{{{name}}}}}."
            raise SetupError(f"{where}, which is neither an earlier stage nor a column of {source}; {way_out}")
