"""Getting each process's rows safely into the run's files.

A process appends frames to its own `Journal`. A `Sender` thread passes them on to a helper process beside rank 0,
whose `Collector` copies them to its disk; this is called the gather. The `Sealer` then turns journals into finished
files. `Recording` sets all this up, with a `Coordinator` for what the processes must decide together.
"""
