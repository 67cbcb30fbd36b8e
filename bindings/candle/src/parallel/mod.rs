//! Data-parallel training.

mod agreement;
mod bucket;
#[cfg(feature = "cuda")]
mod cuda;
mod host;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::PoisonError;

use candle_core::backprop::GradStore;
use candle_core::{Device, Var};
use candle_nn::VarMap;
use ccl::{Communicator, Op};

use self::bucket::{Bucket, Courier};
use crate::{Error, Result, memory};

/// Keeps the copies of a model on all ranks the same. The [crate's page](crate) shows its use.
pub struct DataParallel<'a> {
    comm: &'a Communicator,
    /// A `VarMap`'s own order differs between ranks.
    variables: BTreeMap<String, Var>,
    source: Option<VarMap>,
    bucket_bytes: usize,
    host: host::Staging,
    #[cfg(feature = "cuda")]
    cuda: cuda::SideStream,
}

impl<'a> DataParallel<'a> {
    /// Gives every rank's variables the values of rank 0's. All ranks must call it, once the model is built.
    ///
    /// If the ranks' variables differ in name, shape or type, all get an error that names one. If they
    /// are on a GPU, this [attaches](crate::attach) it.
    pub fn new(comm: &'a Communicator, variables: &VarMap) -> Result<Self> {
        let named = variables.data().lock().unwrap_or_else(PoisonError::into_inner).clone();
        Ok(Self { source: Some(variables.clone()), ..Self::from_variables(comm, named)? })
    }

    /// Like [`new`](Self::new), for a model that has no `VarMap`, or for part of one.
    pub fn from_variables(
        comm: &'a Communicator,
        named: impl IntoIterator<Item = (impl Into<String>, Var)>,
    ) -> Result<Self> {
        let mut variables = BTreeMap::new();
        for (name, variable) in named {
            let name = name.into();
            if variables.insert(name.clone(), variable).is_some() {
                return Err(Error::argument(format!("two variables are named {name:?}")));
            }
        }
        agreement::check(comm, &variables)?;
        if variables.is_empty() {
            return Err(Error::argument("there are no variables: build the model first"));
        }
        for variable in variables.values() {
            crate::attach(comm, variable.device())?;
            variable.set(&crate::broadcast(comm, variable, 0)?)?;
        }
        comm.synchronize()?;
        Ok(Self {
            comm,
            variables,
            source: None,
            bucket_bytes: 4 << 20,
            host: Default::default(),
            #[cfg(feature = "cuda")]
            cuda: Default::default(),
        })
    }

    /// Sets the most bytes of gradients that share one call: 4 MiB by default, and the same on all ranks.
    /// A larger gradient goes alone.
    #[must_use]
    pub fn bucket_bytes(self, bucket_bytes: usize) -> Self {
        Self { bucket_bytes, ..self }
    }

    /// Replaces each variable's gradient with its mean over all ranks. All ranks must call it.
    ///
    /// A gradient that this rank lacks counts as zeros. One that every rank lacks stays absent, so the
    /// optimizer skips that variable, as it would in one process.
    pub fn average(&mut self, gradients: &mut GradStore) -> Result<()> {
        self.check(gradients)?;
        let has_gradient = |variable: &Var| u8::from(gradients.get(variable).is_some());
        let mut anywhere = Vec::from_iter(self.variables.values().map(has_gradient));
        self.comm.all_reduce(&mut anywhere, Op::Max)?;
        if self.comm.size() == 1 {
            return Ok(());
        }

        let used = self.variables.values().zip(anywhere).filter(|&(_, used)| used != 0);
        let buckets = Bucket::fill(used.map(|(variable, _)| variable.clone()), self.bucket_bytes);
        self.exchange(&buckets, gradients).inspect_err(|_| {
            // Peers know nothing of a failure in candle, and would wait for the remaining buckets.
            if self.comm.check().is_ok() {
                self.comm.abort();
            }
        })
    }

    fn exchange(&mut self, buckets: &[Bucket], gradients: &mut GradStore) -> Result<()> {
        for run in buckets.chunk_by(|one, next| one.device().same_device(next.device())) {
            match run[0].device() {
                Device::Cpu => self.host.average(self.comm, run, gradients)?,
                #[cfg(feature = "cuda")]
                Device::Cuda(_) => self.cuda.average(self.comm, run, gradients)?,
                other => return Err(memory::unsupported(other)),
            }
        }
        // The optimizer must never see the NaNs of a failed call on the GPU.
        Ok(self.comm.synchronize()?)
    }

    fn check(&self, gradients: &GradStore) -> Result<()> {
        if let Some(source) = &self.source {
            let current = source.data().lock().unwrap_or_else(PoisonError::into_inner);
            let is_known = |name: &String, variable: &Var| {
                self.variables.get(name).is_some_and(|known| known.id() == variable.id())
            };
            if let Some((name, _)) =
                current.iter().find(|(name, variable)| !is_known(name, variable))
            {
                return Err(Error::argument(format!(
                    "the variable {name:?} was made after DataParallel::new, so ranks do not share it"
                )));
            }
        }
        for (name, variable) in &self.variables {
            let Some(gradient) = gradients.get(variable) else { continue };
            if (gradient.shape(), gradient.dtype()) != (variable.shape(), variable.dtype())
                || !gradient.device().same_device(variable.device())
            {
                let [variable, gradient] =
                    [variable.as_tensor(), gradient].map(agreement::describe);
                return Err(Error::argument(format!(
                    "the variable {name:?} is {variable}, but its gradient is {gradient}"
                )));
            }
        }
        Ok(())
    }
}

impl fmt::Debug for DataParallel<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DataParallel")
            .field("comm", self.comm)
            .field("variables", &self.variables.keys())
            .field("bucket_bytes", &self.bucket_bytes)
            .finish_non_exhaustive()
    }
}
