"""A store wait that nobody is left to end times out early, and no other does."""

QUICK = {"RANKWIRE_HEARTBEAT_TIMEOUT": "1.5"}


def test_the_early_end_after_a_loss_is_a_timeout_and_a_loss(run):
    run("store_waits.setter_dies", 2, killed=[1], **QUICK)


def test_a_wait_outlasts_a_shutdown_while_a_callback_runs_and_then_times_out(run):
    run("store_waits.callback_sets", 2, **QUICK)


def test_a_wait_outlasts_a_loss_while_a_watcher_runs(run):
    run("store_waits.watcher_sets", 2, killed=[1], **QUICK)
