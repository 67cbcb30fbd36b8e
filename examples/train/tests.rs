use std::thread;

use tempfile::NamedTempFile;

use super::*;

fn file(contents: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(contents).unwrap();
    file
}

/// Each rank's weights and last loss.
fn trained(file: &NamedTempFile, ranks: usize, steps: u64) -> Vec<(Vec<f32>, f32)> {
    let text = &Text::open(file.path()).unwrap();
    let ranks =
        ccl::Options::from_vars([("CCL_TIMEOUT", "120")]).unwrap().join_threads(ranks).unwrap();
    let rank = move |comm: Communicator| {
        let (mut model, mut loss) = (Model::new(), f32::NAN);
        for step in 0..steps {
            loss = train(&comm, &mut model, text, step).unwrap();
        }
        (model.weights, loss)
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter(ranks.into_iter().map(|comm| scope.spawn(move || rank(comm))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn distance(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
}

#[test]
fn several_ranks_reach_the_weights_of_one() {
    let file = file(b"She sells sea shells by the sea shore.\n");
    let (alone, loss) = trained(&file, 1, 12).remove(0);
    assert!(loss < 6.0, "guessing costs 8 bits a byte, and the model needs {loss}");
    let travelled = distance(&alone, &Model::new().weights);
    for size in [2, 3] {
        let ranks = trained(&file, size, 12);
        assert!(ranks.iter().all(|rank| *rank == ranks[0]), "{size} ranks disagree");
        // Only the order of the additions differs.
        let apart = distance(&ranks[0].0, &alone);
        assert!(apart < 1e-5 * travelled, "{size} ranks end {apart} away, after {travelled}");
    }
}

#[test]
fn any_file_that_holds_a_byte_will_do() {
    let huge = file(b"");
    huge.as_file().set_len(1 << 36).unwrap();
    for file in [file(b"a"), file(b"\xff\xfe\0\xc3"), huge] {
        let (_, loss) = trained(&file, 1, 4)[0];
        assert!(loss < 7.9, "{loss}");
    }
    assert_eq!(Text::open(file(b"").path()).err().unwrap().to_string(), "it is empty");
    assert_eq!(Text::open("/".as_ref()).err().unwrap().to_string(), "it is not a regular file");
}
