//! An op's decomposition is its definition, so the CPU's own step for it must agree.

use crate::samples;
use crate::support::assert_same;

#[test]
fn each_op_agrees_with_its_decomposition() {
    for graph in samples::all() {
        assert_same(
            &graph,
            &graph.decompose(|_, _| false).unwrap(),
            "decomposed",
        );
    }
}
