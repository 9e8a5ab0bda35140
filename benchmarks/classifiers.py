"""Each classifier's `test_then_train` beside its peers: accuracy, and rows per CPU second."""

import functools

from benchmarks import river_peers, timing
from benchmarks.streams import chosen_streams, stream_parser


def _river(name, most_rows=None):
    return functools.partial(timing.row_by_row, functools.partial(river_peers.create, name), most_rows=most_rows)


PEERS = {
    "MOA tree": functools.partial(timing.moa, "classifiers.trees.HoeffdingTree"),
    "MOA adaptive tree": functools.partial(timing.moa, "classifiers.trees.HoeffdingAdaptiveTree"),
    "MOA WCE": functools.partial(timing.moa, "classifiers.meta.AccuracyWeightedEnsemble"),
    "River forest": _river("forest"),
    "River k-NN": _river("k-NN", most_rows=3000),
    "River softmax": _river("softmax", most_rows=20_000),
    "River tree": _river("tree"),
}
RIVALS = {
    "auto": ["River forest"],
    "boost": ["River forest"],
    "forest": ["River forest"],
    "knn": ["River k-NN"],
    "linear": ["River softmax"],
    "vfdt": ["MOA tree", "River tree"],
    "cvfdt": ["MOA adaptive tree"],
    "repro": ["MOA adaptive tree"],
    "sea": ["MOA WCE"],
    "wce": ["MOA WCE"],
    "rules": ["MOA WCE"],
}


def main():
    parser = stream_parser(__doc__)
    parser.add_argument("learners", nargs="*", default=list(RIVALS))
    parser.add_argument("--unwatched", action="store_true", help="with no change detection, like the peers")
    arguments = parser.parse_args()
    streams = list(chosen_streams(arguments))
    peer_results = {}
    for learner in arguments.learners:
        print()
        timing.print_row("Stream", f"`{learner}`", *RIVALS[learner], "Speed ratio", heading=True)
        for name, frame, labels in streams:
            for peer in RIVALS[learner]:
                if (peer, name) not in peer_results:
                    peer_results[peer, name] = PEERS[peer](frame, labels)
            ours, theirs = (
                timing.batch(learner, frame, labels, watch_changes=not arguments.unwatched),
                [peer_results[p, name] for p in RIVALS[learner]],
            )
            ratio = ours.rows_per_second / max(result.rows_per_second for result in theirs)
            cells = [f"{result.accuracy:.2%}, {result.rows_per_second:,.0f}/s" for result in (ours, *theirs)]
            timing.print_row(name, *cells, f"{ratio:.1f}x")


if __name__ == "__main__":
    main()
