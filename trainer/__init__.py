"""Fine-tunes a model on the DeepSpeed engine. The files here tell the story of a run, in order:

    main.py         the entry for launchers
    setup.py        everything before step 1
    data.py         the run's shards and their mix
    loop.py         the one training loop
    engine.py       one optimizer step, with optim.py
    validation.py   which model is the best so far

Each package beside them has one subject, which its first line names.
"""
