"""The search, which decides how a step runs, by trying choices and keeping the best.

An ILP can weigh only the alternatives that are present in one graph. Some alternatives change the
graph itself: recomputing values, computing the logits in chunks, or cutting the step into stages.
Those are the `Choices` of this part. Evaluating one set of choices rewrites the program, lowers it
and solves for its shardings, which gives an `Attempt`. *Proposers* read the attempts so far and
suggest what to try next, and the search ends when none has a new suggestion.

`JAXSHARD_DEBUG=1` prints every attempt. For a step that is short of memory, they might be:

    choices                            step      peak       outcome
    as written                         -         >= 31 GiB  over the budget
    24 values recomputed               241 ms    9 GiB      21.7% slower
    9 values recomputed, mesh x=8      198 ms    15 GiB     chosen

In the order in which to read them:

    search.py                the loop, and the list of proposers. ADD A PROPOSER HERE
    attempts.py              `Choices`, `Attempt`, and how attempts are ranked
    job.py                   `Job`: what is to be planned, and what the options allow
    program_proposers.py     the proposers for a step that runs as one program
    pipeline_proposers.py    the proposers for a step that is cut into stages
    programs.py              evaluates choices for one program
    pipelines.py             evaluates choices for a pipeline
    target.py                the devices that are planned for
    together.py              chooses one mesh for several functions, and shards what they share
    frames.py                `Frame`: what that fixes about each function's own search
"""
