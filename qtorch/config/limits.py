"""The largest requests that are accepted. docs/runs.md lists them for users."""

LEARNERS = 2**20
ENVIRONMENTS = 2**22  # L × N
GYMNASIUM_ENVIRONMENTS = 2**14  # L × N, each a Python object
WORKER_PROCESSES = 64
ACTIONS = 2**12
ACTION_VALUES = 2**26  # L × N × A, read in one step
MAP_CELLS = 2_000_000
TEXT_FILE_BYTES = 2**24
TABLE_CELLS = 2**27  # L × S × A
NETWORK_WEIGHTS = 2**26  # over all learners
NETWORK_ACTIVATIONS = 2**28  # in one update
REPLAY_BYTES = {"cpu": 2**33, "accelerator": 2**35}
TRACE_ENTRIES = 2**26  # L × N × trace length
LOGGED_TRANSITIONS = 2**26  # over all learners, for Dyna-Q or between the planning rounds of `model`
KEPT_EPISODES = 2**26  # over all learners
SOLVER_WORK = 10**11  # outcomes × sweeps
SWEEP_CONFIGURATIONS = 10_000
SWEEP_LEARNERS = 2**22
MEMORY_COLUMNS = 2**15
