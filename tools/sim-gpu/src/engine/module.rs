//! Modules, their functions, and the checks of a launch.

use std::sync::{Arc, Mutex};

use super::{Call, Handle, State, lookup};
use crate::config::config;
use crate::error::{Code, Result, bail, ensure, error};
use crate::memory::{self, HostFlags, Kind, Owner, lock};
use crate::ptx::{self, Kernel, Program};
use crate::vm::Launch;

/// Dynamic shared memory that a kernel may use without asking.
const DEFAULT_SHARED_BYTES: usize = 48 << 10;

pub struct Module {
    pub owner: Arc<Owner>,
    program: Arc<Program>,
    globals: u64,
}

pub struct Function {
    module: Handle,
    kernel: usize,
    dynamic_shared_limit: usize,
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared_bytes: usize,
}

/// Decodes each text once per process.
fn decode(text: &str) -> Result<Arc<Program>> {
    static CACHE: Mutex<Vec<(String, Arc<Program>)>> = Mutex::new(Vec::new());
    let mut cache = lock(&CACHE);
    if let Some((_, program)) = cache.iter().find(|(known, _)| known == text) {
        return Ok(program.clone());
    }
    let program = Arc::new(ptx::parse(text)?);
    cache.truncate(15);
    cache.insert(0, (text.to_owned(), program.clone()));
    Ok(program)
}

/// Ten times the newest PTX version that a driver reads.
fn newest_ptx(driver_version: i32) -> u32 {
    match (driver_version as u32 / 1000, driver_version as u32 % 1000 / 10) {
        (12, minor @ 6..) => [85, 86, 87, 88][minor.min(9) as usize - 6],
        (major, minor) => major.saturating_sub(4) * 10 + minor,
    }
}

impl State {
    /// The function's program and kernel, and its limit of dynamic shared memory.
    pub fn function(&mut self, handle: Handle) -> Result<(&Program, &Kernel, &mut usize)> {
        let function = lookup(&mut self.functions, handle, "function")?;
        let program = &*lookup(&mut self.modules, function.module, "module")?.program;
        Ok((program, &program.kernels[function.kernel], &mut function.dynamic_shared_limit))
    }

    /// The address and size of a module's variable.
    pub fn global(&mut self, module: Handle, name: &str) -> Result<(u64, usize)> {
        let module = lookup(&mut self.modules, module, "module")?;
        let &(offset, size) = module.program.global_names.get(name).ok_or(Code::NotFound)?;
        Ok((module.globals + offset as u64, size))
    }

    /// Checks a launch in `owner`'s context. `arguments` fills in the kernel's parameter block.
    pub fn prepare(
        &mut self,
        owner: &Owner,
        function: Handle,
        Shape { grid, block, dynamic_shared_bytes }: Shape,
        arguments: impl FnOnce(&Kernel, &mut [u8]) -> Result,
    ) -> Result<Arc<Launch>> {
        let &mut Function { module, kernel: index, dynamic_shared_limit } =
            lookup(&mut self.functions, function, "function")?;
        let module = lookup(&mut self.modules, module, "module")?;
        ensure!(
            module.owner.context == owner.context,
            InvalidHandle,
            "the kernel was loaded in another context"
        );
        let kernel = &module.program.kernels[index];
        let (name, threads, limit) = (
            &kernel.name,
            block.into_iter().fold(1, u32::saturating_mul),
            kernel.max_threads.min(1024),
        );
        let fits = (1..=limit).contains(&threads)
            && block[2] <= 64
            && kernel.required_block.is_none_or(|only| only == block);
        ensure!(
            fits,
            InvalidValue,
            "{name} cannot run in blocks of {block:?} threads (at most {limit} in all)"
        );
        let fits = grid
            .iter()
            .zip([i32::MAX as u32, 65535, 65535])
            .all(|(size, limit)| (1..=limit).contains(size));
        ensure!(fits, InvalidValue, "{grid:?} is not a valid grid");
        let fits = dynamic_shared_bytes <= dynamic_shared_limit;
        ensure!(
            fits,
            InvalidValue,
            "{name} may have {dynamic_shared_limit} bytes of dynamic shared memory"
        );
        let size = kernel.parameter_bytes();
        let mut bytes = vec![0; size.next_multiple_of(8)];
        arguments(kernel, &mut bytes[..size])?;
        let parameters = bytes.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect();
        let (program, globals) = (module.program.clone(), module.globals);
        Ok(Arc::new(Launch {
            program,
            kernel: index,
            globals,
            grid,
            block,
            dynamic_shared_bytes,
            parameters,
        }))
    }
}

impl Call {
    pub fn load_module(&mut self, image: &[u8]) -> Result<Handle> {
        let owner = self.current()?;
        let text = str::from_utf8(image).ok().filter(|text| text.contains(".version"));
        let program =
            decode(text.ok_or_else(|| error!(InvalidImage, "only PTX text can be loaded"))?)?;
        let (version, target) = (program.version, program.architecture);
        if version > newest_ptx(config().driver_version) {
            bail!(
                UnsupportedPtxVersion,
                "PTX {}.{} is too new for this driver",
                version / 10,
                version % 10
            );
        }
        ensure!(
            target <= config().architecture,
            NoBinaryForGpu,
            "the PTX needs a device of sm_{target} or later"
        );
        let limit = if version >= 81 { 32764 } else { 4096 };
        let fit = program.kernels.iter().all(|kernel| kernel.parameter_bytes() <= limit);
        ensure!(fit, InvalidPtx, "a kernel has more than {limit} bytes of parameters");
        self.load_code(&owner)?;
        let mut globals = 0;
        if let size @ 1.. = program.globals.len() {
            globals = memory::allocate(&owner, Kind::Device, size, HostFlags::default())?;
            // SAFETY: the allocation is new, and as large as the variables.
            unsafe {
                memory::holder(globals, size as u64)?
                    .host()
                    .copy_from(program.globals.as_ptr(), size)
            };
        }
        let handle = self.new_handle();
        self.modules.insert(handle, Module { owner, program, globals });
        Ok(handle)
    }

    pub fn unload_module(&mut self, handle: Handle) -> Result {
        let context = lookup(&mut self.modules, handle, "module")?.owner.context;
        let owner = self.enter(context)?;
        self.load_code(&owner)?;
        self.functions.retain(|_, function| function.module != handle);
        self.modules.remove(&handle).into_iter().for_each(|module| memory::release(module.globals));
        Ok(())
    }

    /// The first request for a function loads it, as under CUDA's lazy loading.
    pub fn get_function(&mut self, module: Handle, name: &str) -> Result<Handle> {
        let Module { owner, program, .. } = lookup(&mut self.modules, module, "module")?;
        let kernel =
            program.kernels.iter().position(|kernel| kernel.name == name).ok_or(Code::NotFound)?;
        let (context, dynamic_shared_limit) =
            (owner.context, DEFAULT_SHARED_BYTES.saturating_sub(program.shared_bytes));
        let owner = self.enter(context)?;
        if let Some((&handle, _)) = self
            .functions
            .iter()
            .find(|(_, known)| (known.module, known.kernel) == (module, kernel))
        {
            return Ok(handle);
        }
        self.load_code(&owner)?;
        let handle = self.new_handle();
        self.functions.insert(handle, Function { module, kernel, dynamic_shared_limit });
        Ok(handle)
    }
}
