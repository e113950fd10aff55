import signal

# A scheduler's notice may come while Python still imports. It waits until the command listens for it.
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGUSR2])

from rampup.cli.app import main  # noqa: E402

try:
    main()
finally:  # Unloading a framework takes seconds, and a notice then would turn a finished job into a failed one.
    for notice in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(notice, signal.SIG_IGN)
