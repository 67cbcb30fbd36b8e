//! The buffer that traffic is sent from and received into.

use ccl::raw::Stream;
use ccl::{Communicator, Error, Result};

/// `f32`s in host or GPU memory.
pub trait Memory {
    /// Readies a communicator for this memory. All ranks call it together.
    fn attach(&self, comm: &Communicator) -> Result<()>;
    fn len(&self) -> usize;
    /// The address of [`len`](Self::len) elements, and for a GPU the stream that orders their use.
    fn place(&mut self) -> (*mut f32, Option<Stream>);
    /// Sets the first `len` elements.
    fn write(&mut self, len: usize, fill: &dyn Fn(&mut [f32])) -> Result<()>;
    fn read(&mut self, len: usize) -> Result<&[f32]>;
}

pub fn on_host(len: usize) -> Result<Box<dyn Memory>> {
    let mut elements = bytemuck::allocation::try_zeroed_vec::<f32>(len)
        .map_err(|()| Error::Argument(format!("there is no memory for {len} elements")))?;
    // Pages that were never written all read from one, which is quicker than real memory.
    std::hint::black_box(&mut elements).iter_mut().step_by(1024).for_each(|element| *element = 0.0);
    Ok(Box::new(elements))
}

impl Memory for Vec<f32> {
    fn attach(&self, _: &Communicator) -> Result<()> {
        Ok(())
    }

    fn len(&self) -> usize {
        Vec::len(self)
    }

    fn place(&mut self) -> (*mut f32, Option<Stream>) {
        (self.as_mut_ptr(), None)
    }

    fn write(&mut self, len: usize, fill: &dyn Fn(&mut [f32])) -> Result<()> {
        fill(&mut self[..len]);
        Ok(())
    }

    fn read(&mut self, len: usize) -> Result<&[f32]> {
        Ok(&self[..len])
    }
}
