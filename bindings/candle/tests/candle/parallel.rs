use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::VarMap;
use ccl_candle::{DataParallel, Error};

use crate::{assert_refused, assert_same, ranks, sample};

const MODEL: [(&str, &[usize], DType); 6] = [
    ("a", &[3, 5], DType::F32),
    ("b", &[7], DType::BF16),
    ("c", &[], DType::F32),
    ("d", &[30, 40], DType::F32),
    ("e", &[2, 2], DType::F64),
    ("f", &[3], DType::F16),
];

fn typed(rank: usize, dims: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
    Ok(sample(rank, dims)?.to_dtype(dtype)?.to_device(device)?)
}

fn variable(rank: usize, dims: &[usize], device: &Device) -> Result<Var> {
    Ok(Var::from_tensor(&typed(rank, dims, DType::F32, device)?)?)
}

#[test]
fn variables_are_broadcast_and_gradients_averaged_in_buckets_of_any_size() {
    ranks(3, |comm, device| {
        for bucket_bytes in [0, 64, usize::MAX] {
            let mut named = Vec::new();
            for (name, dims, dtype) in MODEL {
                named.push((name, Var::from_tensor(&typed(comm.rank(), dims, dtype, device)?)?));
            }
            named.rotate_left(comm.rank());
            let mut parallel =
                DataParallel::from_variables(comm, named.clone())?.bucket_bytes(bucket_bytes);

            let like =
                |rank, variable: &Var| typed(rank, variable.dims(), variable.dtype(), device);
            for step in 0..2 {
                let mut gradients = GradStore::default();
                for (_, variable) in &named {
                    gradients.insert(variable, like(step + comm.rank(), variable)?);
                }
                parallel.average(&mut gradients)?;
                for (_, variable) in &named {
                    assert_same(variable, &like(0, variable)?);
                    assert_same(gradients.get(variable).unwrap(), &like(step + 1, variable)?);
                }
            }
        }
        Ok(())
    });
}

#[test]
fn a_missing_gradient_is_zero_unless_all_ranks_lack_it() {
    ranks(2, |comm, device| {
        let [frozen, rare, shared] = [(); 3].map(|()| variable(0, &[4], device).unwrap());
        let named =
            [("frozen", frozen.clone()), ("rare", rare.clone()), ("shared", shared.clone())];
        let mut parallel = DataParallel::from_variables(comm, named)?;
        for owner in [0, 1, 0] {
            // Both gradients are one tensor, which must come out unchanged.
            let gradient = sample(1, &[4])?.to_device(device)?;
            let mut gradients = GradStore::default();
            gradients.insert(&shared, gradient.clone());
            if comm.rank() == owner {
                gradients.insert(&rare, gradient.clone());
            }
            parallel.average(&mut gradients)?;
            assert!(gradients.get(&frozen).is_none());
            assert_same(gradients.get(&rare).unwrap(), &(sample(1, &[4])? / 2.0)?);
            assert_same(gradients.get(&shared).unwrap(), &sample(1, &[4])?);
            assert_same(&gradient, &sample(1, &[4])?);
        }
        let mut none = GradStore::default();
        parallel.average(&mut none)?;
        assert_eq!(none.get_ids().count(), 0);
        Ok(())
    });
}

#[test]
fn strided_gradients() {
    ranks(3, |comm, device| {
        let weight = variable(0, &[3, 5], device)?;
        let mut gradients = GradStore::default();
        gradients.insert(&weight, sample(comm.rank(), &[5, 3])?.to_device(device)?.t()?);
        DataParallel::from_variables(comm, [("weight", weight.clone())])?
            .average(&mut gradients)?;
        assert_same(gradients.get(&weight).unwrap(), &sample(1, &[5, 3])?.t()?);
        Ok(())
    });
}

#[test]
fn every_rank_learns_how_the_models_differ() {
    ranks(3, |comm, device| {
        let with = |ours: &[(&str, [usize; 2])]| {
            let named = if comm.rank() == 2 { ours } else { &[("w", [2, 3])] };
            let named =
                named.iter().map(|(name, dims)| (*name, variable(0, dims, device).unwrap()));
            DataParallel::from_variables(comm, named)
        };
        assert_refused(with(&[("w", [3, 2])]), &["rank 2", r#""w" as f32 [2, 3]"#, "[3, 2]"]);
        assert_refused(with(&[("v", [2, 3])]), &[r#""w""#, r#""v""#]);
        assert_refused(with(&[("w", [2, 3]), ("x", [1, 1])]), &["no such variable", r#""x""#]);
        assert_refused(with(&[]), &[r#""w""#, "no such variable"]);
        with(&[("w", [2, 3])])?;
        Ok(())
    });
}

#[test]
fn misuse_is_named() {
    ranks(2, |comm, device| {
        let (variables, weight) = (VarMap::new(), variable(0, &[4], device)?);
        assert_refused(DataParallel::new(comm, &variables), &["build the model first"]);
        let twice = [("w", weight.clone()), ("w", weight.clone())];
        assert_refused(DataParallel::from_variables(comm, twice), &[r#"named "w""#]);

        variables.data().lock().unwrap().insert("w".into(), weight.clone());
        let mut parallel = DataParallel::new(comm, &variables)?;
        let mut gradients = GradStore::default();
        gradients.insert(&weight, sample(0, &[3])?.to_device(device)?);
        assert_refused(parallel.average(&mut gradients), &[r#""w""#, "[4]", "[3]"]);

        variables.data().lock().unwrap().insert("late".into(), variable(0, &[1], device)?);
        assert_refused(parallel.average(&mut GradStore::default()), &[r#""late" was made after"#]);
        Ok(())
    });
}

#[test]
fn a_rank_that_stops_training_is_named() {
    ranks(2, |comm, device| {
        let mut parallel = DataParallel::from_variables(comm, [("w", variable(0, &[4], device)?)])?;
        if comm.rank() == 1 {
            return Ok(());
        }
        match parallel.average(&mut GradStore::default()) {
            Err(Error::Ccl(error)) => assert_eq!(error.ranks(), [1]),
            other => panic!("{other:?}"),
        }
        Ok(())
    });
}
