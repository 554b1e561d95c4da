import random
import tracemalloc

import gymnasium
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

import qtorch
from qtorch.envs.grid import GridEnv, read_map

CLEAN = "S.#.\n..T.\n...G\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        CLEAN.lower(),
        "SFWF\nFFHF\nFFFG",
        "S\t.\t#\t.\n.\t.\tT\t.\n.\t.\t.\tG\n",
        "S, ., #, .,\n., ., T, .,\n., ., ., G,\n,,,,\n",
        "My maze;;;\nS;.;#;.\n.;.;T;.\n.;.;.;G\n",
        "\n\n  S . # .  \n\n  . . T . \n  . . . G\n\n",
        "# my first maze\nS.#.\n# the middle\n..T.\n...G\n// done",
        "Maze\n" + CLEAN,
        f"```text\n{CLEAN}```\n",
        "sep=;\nS;.;#;.\n.;.;T;.\n.;.;.;G\n",
        "S . # .  # the top row\n. . T . // careful\n. . . G #exit here",
        "# S = start, G = goal\nslip: 0\n" + CLEAN,
        '["S.#.",\n "..T.",\n "...G"]',
    ],
)
def test_reformatted_map_has_the_same_solution(text, scratch):
    (scratch / "clean.txt").write_text(CLEAN)
    (scratch / "saved.txt").write_bytes(text.encode())
    clean, saved = qtorch.solve("clean.txt"), qtorch.solve("saved.txt")
    assert saved["optimal_return"] == pytest.approx(10 - 4 * 0.1)
    assert torch.equal(saved["q"], clean["q"])


@given(
    st.integers(1, 6).flatmap(
        lambda width: st.lists(st.text(".#T", min_size=width, max_size=width), min_size=1)
    ),
    st.sampled_from(["", " ", "\t", ",", ", ", ";"]),
    st.sampled_from(["\n", "\r\n", " \n\n"]),
    st.booleans(),
)
def test_separators_and_line_endings_do_not_change_a_map(inside, separator, line_end, lower):
    rows = ["#" * (len(inside[0]) + 2), "SG" + inside[0], *("#." + row for row in inside[1:])]
    text = line_end.join(separator.join(row) for row in rows)
    assert read_map(text.lower() if lower else text, "map").rows == rows


@given(st.text("SG.#Tx =,\n\t5é", max_size=30))
def test_any_text_parses_to_a_rectangle_or_raises_usage_error(text):
    try:
        rows = read_map(text, "map").rows
    except qtorch.UsageError as error:
        assert str(error).startswith("map")
    else:
        assert len({len(row) for row in rows}) == 1 and "S" in "".join(rows)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("S..\n..\n..G", "line 2: this row has 2 cells"),
        ("S..\n\n.x.\n..G", "line 3: unknown letter 'X'"),
        ("S.x.\n...G", "line 1: unknown letter 'X'"),
        ("#S.#\n#.x#\n#.G#", "line 2: unknown letter 'X'"),
        ("...\n..G", "lines 1 to 2: the map has no start"),
        ("S.#.\n.T#G", "line 2: the goal in column 4 cannot be reached"),
        ("SGG", "line 1: the goal in column 3 cannot be reached"),
        (". . T xx\nS . . G", "line 1: unknown letter 'X'"),
        ("slip = 0,1\nSG", "line 1: slip must be given once, as a number"),
        ("A = 1\nA = 2\nSA", "line 2: A must be given once"),
        ("S,,.\n.,,G", "line 1: a cell is left blank"),
        ("S,.,.,\n,T,.,.\n,.,.,G", "line 2: a cell is left blank"),
        ("S\t.\t\n\tT\t.\n\t.\tG", "line 2: a cell is left blank"),
        ("#S..#\n#xoo#\n#..G#", "line 2: unknown letter 'X'"),
        ("#xoo#\n#S..#\n#..G#", "line 1: unknown letter 'X'"),
        ("#S..#\n#TT.# two traps\n#..G#", "line 2: unknown letter 'O'"),
        ("#S..#\n#T.# <- a trap\n#..G#", "line 2: this row has 4 cells"),
        ("S   G", "line 1: a cell is left blank"),
        ("slop = 0.2\nSG", "line 1: unknown option 'slop'; did you mean slip"),
    ],
)
def test_bad_map_is_reported_with_its_line(text, message):
    with pytest.raises(qtorch.UsageError, match=message):
        read_map(text, "map")


@pytest.mark.parametrize("line", ["slip = 0.3", "Slip: 0.3", "slip 0.3", "slip,0.3,,", "slip=0.3 # icy"])
def test_option_is_never_parsed_as_a_title(line):
    assert read_map(f"{line}\nS..G", "map").options == {"slip": 0.3}


def test_rewards_and_slip_equal_the_values_worked_out_on_paper():
    mdp = GridEnv("slip = 0.4\nstep = -1\nb = 3\n. T .\n# S G\n. B .", trap_reward=-7).mdp

    def get_outcomes(action):
        arrays = (mdp.next_state, mdp.probability, mdp.reward, mdp.terminated)
        return set(zip(*(array[4, action].tolist() for array in arrays), strict=True))

    assert get_outcomes(2) == {(5, 0.6, 10, True), (1, 0.2, -7, True), (7, 0.2, 3, True)}
    assert get_outcomes(0) == {(4, 0.6, -1, False), (1, 0.2, -7, True), (7, 0.2, 3, True)}


def test_grid_passes_the_gymnasium_env_checker():
    env = gymnasium.make("qtorch/Grid-v0", slip=0.4)
    check_env(env.unwrapped)
    env.reset(seed=0)
    arrivals = [env.reset() and env.step(2)[0] for _ in range(3000)]
    assert [arrivals.count(cell) / 3000 for cell in (1, 4, 0)] == pytest.approx([0.6, 0.2, 0.2], abs=0.03)


def test_large_map_takes_memory_in_proportion_to_its_cells(scratch):
    (scratch / "wide.txt").write_text("\n".join(["S" + "." * 499, *["." * 500] * 498, "." * 499 + "G"]))
    tracemalloc.start()
    mdp = GridEnv((scratch / "wide.txt").read_text()).mdp
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak + sum(array.untyped_storage().nbytes() for array in mdp.get_arrays().values()) < 200 * 500**2
    run = qtorch.train(env="wide.txt", steps=20_000, max_episode_steps=50)
    assert run.policy().q_table().shape == (250_000, 4)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#######\n#S....#\n#TTTT.#  <- the traps\n#G....#\n#######", 10 - 9 * 0.1),
        ("#######\n#S  # #\n# #   #\n#   #G#\n#######", 10 - 5 * 0.1),
        ("*******\n*S..*.*\n*.*...*\n*...*G*\n*******", 10 - 5 * 0.1),
    ],
    ids=["annotated row", "spaces as floor", "stars as walls"],
)
def test_common_maze_notations_are_solved(text, expected, scratch):
    (scratch / "maze.txt").write_text(text)
    assert qtorch.solve("maze.txt")["optimal_return"] == pytest.approx(expected)


def create_decorated_map(generator):
    """Return the clean rows, the decorated text, and whether a cell was replaced by an unknown letter."""
    choose = generator.choice
    width = generator.randint(3, 8)
    rows = ["".join(generator.choices("#.T", k=width)) for _ in range(generator.randint(1, 4))]
    rows.insert(generator.randint(0, len(rows)), "SG" + "".join(generator.choices("#.", k=width - 2)))
    if is_walled := generator.random() < 0.5:
        rows = ["#" * (width + 2), *(f"#{row}#" for row in rows), "#" * (width + 2)]
    separator = choose(["", "", " ", ",", "; ", "\t", "|"])
    floor = choose(".F " if is_walled and not separator else ".F")
    cells = [list(row.translate(str.maketrans(".#", floor + "#"))) for row in rows]
    if is_corrupt := generator.random() < 0.3:
        row = choose(cells)
        for index in generator.sample(range(1, len(row)), generator.randint(1, len(row) - 2)):
            row[index] = choose("xo?_0")
    notes = ["the traps", "row 2", "start here", "S is the start", "watch out!", "top"]
    lines = [choose(["Maze", "My maze", "Level 1", "The hard one"])] * (generator.random() < 0.3)
    for row in cells:
        lines += [choose(["# ", "// ", "## ", "#"]) + choose(notes)] * (generator.random() < 0.15)
        marker = choose([" # ", "  <- ", " // ", " ← ", " (", " -- ", " ", " #"])
        lines.append(separator.join(row) + (marker + choose(notes)) * (generator.random() < 0.15))
    return rows, choose(["\n", "\r\n", "\n\n"]).join(lines), is_corrupt


def test_decorated_map_equals_the_clean_one_or_is_refused():
    accepted_count = 0
    for seed in range(4000):
        rows, text, is_corrupt = create_decorated_map(random.Random(seed))
        try:
            parsed_rows = read_map(text, "map").rows
        except qtorch.UsageError:
            continue
        assert not is_corrupt and parsed_rows == rows, text
        accepted_count += 1
    assert accepted_count > 2000  # of about 2,800 without an unknown letter
