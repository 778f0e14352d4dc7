"""Gives each run the settings by which it should be compared: no more than set it apart, and no fewer."""

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

from gru_research.core.errors import UserError
from gru_research.core.fingerprints import Fingerprint
from gru_research.reports.record import Record, binned
from gru_research.training.config import TASKS, Config
from gru_research.training.definition import idle_settings, unread_settings
from gru_research.training.directory import Identity

UNUSED = "not used"

_LENGTH = ("train.steps", "train.epochs")
# How a run was carried out.
_INCIDENTAL = [key for key in Config().flat("free") if key not in _LENGTH and not key.startswith("data.")]
_INCIDENTAL += ["data.encoding", "data.literal", "decode.dictionary"]
# These cut and batch the examples, and leave the fingerprint of the data as it is.
_NOT_SELECTING = (
    *("tokenizer", "vocab_size", "min_count", "joint_vocabulary", "max_", "batch_", "buckets"),
    *("encoding", "literal"),
)


def settings_of(identity: Identity) -> dict[str, Any]:
    """A run's settings, with `UNUSED` for those that had no effect on it."""
    config, idle = identity.config, set(identity.idle or ())
    if identity.idle is None:
        idle = unread_settings(config, TASKS.built_in[config.data.task].setting_topics)
        # That needs the run's cell, which may be the user's own.
        with contextlib.suppress(UserError):
            idle |= idle_settings(config, idle).keys()
    return {key: UNUSED if key in idle else value for key, value in config.entries().items()}


def make_comparable(records: Sequence[Record]) -> None:
    """Changes the settings of runs that have started, and marks those that repeat another."""
    _add_versions(records)
    _forget_incidentals(records)
    _extend_early_stops(records)
    for alike in _families(records, ()):
        first, *others = sorted(alike, key=lambda record: record.status != "finished")
        for record in others:
            record.status, record.error = "repeated", f"It is the same run as {first.name}, and is counted once."


def _families(records: Sequence[Record], ignored: Collection[str]) -> list[list[Record]]:
    """The runs that agree in all settings but the `ignored`."""
    families = binned(records, lambda r: frozenset(item for item in r.settings.items() if item[0] not in ignored))
    return list(families.values())


def _fingerprints(identity: Identity) -> dict[str, Fingerprint]:
    """Of all that can change under the same settings, each with the settings that it is known to depend on."""
    data = identity.config.data.entries()
    selecting = {key: value for key, value in data.items() if not any(part in key for part in _NOT_SELECTING)}
    inputs = {"data": (identity.data, selecting), "origin": (identity.origin, {"": identity.config.train.init_from})}
    built_in = {"cell": Fingerprint("built in", "", settings={"model.cell": identity.config.model.cell})}
    return built_in | identity.code | {kind: Fingerprint(text, "", settings=s) for kind, (text, s) in inputs.items()}


def _add_versions(records: Sequence[Record]) -> None:
    """Adds a setting such as `cell version` where code or data differ, and no other setting accounts for it."""
    prints = {record.name: _fingerprints(record.identity) for record in records if record.identity}
    for kind in dict.fromkeys(kind for each in prints.values() for kind in each):
        own = {name: each[kind] for name, each in prints.items() if kind in each}
        labels = {}
        read = {name: _what_it_read(fingerprint) for name, fingerprint in own.items()}
        for family in binned((r for r in records if r.name in read), lambda r, read=read: read[r.name]).values():  # type: ignore[misc]
            versions: list[Fingerprint] = []
            for record in family:
                if not (same := [version for version in versions if version.matches(own[record.name])]):
                    versions.append(own[record.name])
                labels[record.name] = (same or versions[-1:])[0].program[:8]
            if len(versions) == 1:
                labels |= dict.fromkeys((record.name for record in family), UNUSED)
        if set(labels.values()) - {UNUSED}:
            for record in records:
                record.settings[f"{kind} version"] = labels.get(record.name, UNUSED)


def _what_it_read(fingerprint: Fingerprint) -> str:
    return repr({key: value for key, value in fingerprint.settings.items() if key != "seed"})


def _forget_incidentals(records: Sequence[Record]) -> None:
    """A change of backend or of logging between launches splits no seeds, unless runs differ in nothing else."""
    families = _families(records, _INCIDENTAL)
    for key in _INCIDENTAL:
        swept = any(len({record.settings[key] for record in family}) > 1 for family in families)
        if not swept and len({record.settings[key] for record in records}) > 1:
            for record in records:
                record.settings[key] = UNUSED


def _extend_early_stops(records: Sequence[Record]) -> None:
    """A run that stopped early is also the run of any greater length, so it joins the seeds that were extended."""

    def length(record: Record) -> list[float]:
        return [0 if record.settings[key] == UNUSED else record.settings[key] for key in reversed(_LENGTH)]

    def stopped(record: Record) -> bool:
        return record.results.get("status") == "stopped_early"

    for family in _families(records, ("seed", *_LENGTH)):
        longest = max(records if all(map(stopped, family)) else family, key=length)
        # A seed with several runs is part of a sweep over the length itself.
        for record, *others in binned(family, lambda record: record.settings["seed"]).values():
            if stopped(record) and not others:
                record.settings |= {key: longest.settings[key] for key in _LENGTH}
