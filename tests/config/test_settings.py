import pytest
from hypothesis import given
from hypothesis import strategies as st

from qtorch.agents.tabular.rules import RULES
from qtorch.config.parsing import parse_literal
from qtorch.config.schema import apply_overrides, parse_settings
from qtorch.config.toml_file import format_toml, parse_toml, read_config
from qtorch.training.plan import create_plan

plain = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(10**6), 10**6)
    | st.floats(allow_nan=False)
    | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner),
    max_leaves=5,
)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("False", False), ("false", False), ("TRUE", True), ("None", None), ("0.8", 0.8),
        ("-3", -3), ("1e3", 1000.0),
        ("(1,-1,0)", (1, -1, 0)), ("8x8", "8x8"), ("rgb_array", "rgb_array"), ("[SF,FG]", ["SF", "FG"]),
        ("1/4", 0.25), ("{A:5}", {"A": 5}), ("a/b.xml", "a/b.xml"), ("S#G", "S#G"), ("'5'", "5"),
        ("__import__('os')", "__import__('os')"),
    ],
)  # fmt: skip
def test_literals_are_parsed_to_their_types(text, value):
    assert repr(parse_literal(text)) == repr(value)


@given(plain)
def test_a_literal_round_trips_through_repr(value):
    assert repr(parse_literal(repr(value))) == repr(value)


@given(st.text(max_size=12))
def test_surrounding_whitespace_is_ignored(text):
    assert repr(parse_literal(f" {text} ")) == repr(parse_literal(text))


@pytest.mark.parametrize("typed", ["1e6", "1_000_000", "1000000", "1E+6", 1e6])
def test_budget_notations(typed):
    assert repr(parse_settings({"steps": typed})["steps"]) == "1000000"


common = {
    "gamma": st.floats(0, 1),
    "seed": st.integers(0, 2**63 - 1),
    "seeds": st.integers(1, 50),
    "epsilon_end": st.floats(0, 1),
    "epsilon_decay": st.floats(0.5, 1),
    "stop_at": st.floats(-500, 500),
    "env": st.sampled_from(["grid", "MountainCar-v0", "CliffWalking-v1"]),
}
by_agent = st.one_of(
    st.fixed_dictionaries(
        {"rule": st.sampled_from(list(RULES))},
        optional={"alpha": st.floats(1e-9, 1), "episodes": st.integers(1, 999)},
    ),
    st.fixed_dictionaries(
        {"agent": st.just("mlp")}, optional={"hidden": st.just("8,4"), "steps": st.integers(200, 10**9)}
    ),
    st.fixed_dictionaries({"agent": st.just("model")}, optional={"initial_q": st.floats(-9, 9)}),
)


@given(st.fixed_dictionaries({}, optional=common), by_agent)
def test_settings_round_trip_through_toml(first, second):
    settings = create_plan(parse_settings(first | second)).settings
    assert create_plan(parse_toml(format_toml(settings), "file")).settings == settings


@given(st.dictionaries(st.sampled_from(["a", "b_c"]), plain, min_size=1))
def test_environment_arguments_round_trip_through_toml(arguments):
    settings = create_plan({}).settings
    vars(settings)["env_args"] = arguments
    assert repr(parse_toml(format_toml(settings), "file")["env_args"]) == repr(arguments)


def test_a_config_may_have_a_bom_crlf_and_any_letter_case(scratch):
    (scratch / "c.toml").write_bytes(
        b'\xef\xbb\xbf# mine\r\n\r\nNum-Envs = 4\r\nsteps = 1e3\r\nrule = "SARSA"\r\n'
    )
    assert read_config(scratch / "c.toml") == {"num_envs": 4, "steps": 1000, "rule": "sarsa"}


def test_a_flag_removes_the_settings_that_it_supersedes():
    stored = {"steps": 9, "alpha": 0.5, "alpha_end": 0.1, "env_args": {"a": 1}}
    flags = {"episodes": 3, "alpha": 0.2, "env_args": {"b": 2}}
    assert apply_overrides(stored, flags) == {"episodes": 3, "alpha": 0.2, "env_args": {"a": 1, "b": 2}}
