//! What users may write in `CCL_ALGO` and `NCCL_ALGO`, and what it does.

use ccl_core::algorithm::Algorithm::{self, *};
use ccl_core::algorithm::{AlgorithmChoice, Topology, Tuning};
use ccl_core::call::Call;
use ccl_core::call::Collective::{self, *};
use ccl_core::element::{DataType, Op};
use proptest::prelude::*;

use crate::{forced, planner};

fn allowed(choice: AlgorithmChoice, collective: Collective) -> Vec<Algorithm> {
    Algorithm::ALL.iter().copied().filter(|&it| choice.allows(collective, it)).collect()
}

fn parse(text: &str) -> AlgorithmChoice {
    text.parse().unwrap()
}

#[test]
fn names_are_forgiving() {
    for &algorithm in Algorithm::ALL {
        assert_eq!(algorithm.to_string().to_uppercase().parse(), Ok(algorithm));
    }
    for (text, algorithm) in [
        (" One-Shot\r\n", OneShot),
        ("NVLS", Direct),
        ("CollNetDirect", Hierarchical),
        ("PAT", Bruck),
    ] {
        assert_eq!(parse(text), algorithm.into());
    }
    for text in ["", " ", "auto", "\"\"", ";", ","] {
        assert_eq!(parse(text), AlgorithmChoice::default(), "{text:?}");
    }
    assert_eq!(parse("'Ring, Tree,'"), parse("tree,ring"));
}

#[test]
fn lists_follow_nccl() {
    let choice = parse("ring,tree;allreduce:^tree");
    assert_eq!(allowed(choice, Broadcast), [Tree, Ring]);
    assert_eq!(allowed(choice, AllReduce).len(), Algorithm::ALL.len() - 1);
    assert!(!choice.allows(AllReduce, Tree));

    let choice = parse("all_gather: bruck");
    assert_eq!(allowed(choice, AllGather), [Bruck]);
    assert_eq!(allowed(choice, AllReduce), Algorithm::ALL);
    assert_eq!(choice.to_string(), "auto;all_gather:bruck");

    let nccl = |text| allowed(AlgorithmChoice::from_nccl(text).unwrap(), AllReduce);
    assert_eq!(nccl("Tree"), [Tree, Doubling, Halving]);
    assert_eq!(nccl("^NVLS,NVLSTree,CollNetChain,Tree,PAT"), [OneShot, Ring]);
}

#[test]
fn errors_name_the_word_and_the_alternatives() {
    let error = |text: &str| text.parse::<AlgorithmChoice>().unwrap_err().to_string();
    assert!(
        error("ring, rnig").starts_with("unknown algorithm \"rnig\": expected one of one_shot")
    );
    assert!(
        error("allred:ring").starts_with("unknown collective \"allred\": expected one of all_")
    );
}

#[test]
fn a_choice_that_cannot_be_had_is_explained() {
    let (topology, tuning) = (Topology::uniform(4, 4), Tuning::default());
    let call = Call::new(AllReduce, 1000, DataType::I32);
    let ring = forced(&topology, &tuning, Ring);
    assert!(ring.explain(&call).starts_with("ring: as \"ring\" asks"));

    for call in [Call::new(AllToAll, 1000, DataType::I32), call.op(Op::Avg)] {
        assert_eq!(ring.algorithm(&call), planner(&topology, tuning.clone()).algorithm(&call));
        assert!(ring.explain(&call).contains("automatic, since \"ring\" names no algorithm"));
    }
    assert!(ring.explain(&call.op(Op::Avg)).contains("in rank order (an integer avg)"));
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_choice_reads_back(
        text in "(((reduce|all_to_all|sendrecv):)?\\^?((ring|tree|PAT|auto),){0,3};){0,4}",
    ) {
        let choice = parse(&text);
        prop_assert_eq!(parse(&choice.to_string()), choice);
    }

    #[test]
    fn no_text_panics(text in "[a-z^:;, é\"]{0,20}") {
        if let Err(error) = text.parse::<AlgorithmChoice>() {
            prop_assert!(error.to_string().starts_with("unknown "));
        }
    }
}
