"""Settings that select probes, for `probe`, `train` and `curate`."""

from pydantic import Field

from prefsmith.core.settings.base import Settings, StringList, UserPaths


class ProbeSelectionSettings(Settings):
    # Empty lists are not serialized, so cache keys that were stored without these settings stay valid.
    probes: UserPaths = Field(
        [], description="TOML file of probes to add to the built-in ones.", exclude_if=lambda paths: not paths
    )
    skip_probe: StringList = Field(
        [],
        description="Probe to leave out, such as markdown if your users do prefer it.",
        exclude_if=lambda names: not names,
    )


class DebiasSettings(ProbeSelectionSettings):
    debias: bool = Field(
        False,
        description="Also train on edited responses, so that padding, flattery, empty replies and the other "
        "probes gain no reward.",
        exclude_if=lambda is_enabled: not is_enabled,
    )
