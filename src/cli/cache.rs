//! `kgen cache`: what kgen keeps between runs.

use clap::{Args, ValueEnum};

use super::console::print_line;
use crate::error::Result;
use crate::jit::{CachePart, cache_folder, cache_limit};

#[derive(Args)]
pub struct CacheArgs {
    /// Remove these parts first [default: all]; for fetched models, see `kgen models`
    #[arg(long, value_enum, value_name = "PART", num_args = 0..)]
    clear: Option<Vec<CachePart>>,
}

pub fn cache(args: &CacheArgs) -> Result<()> {
    let (folder, limit) = (cache_folder()?, cache_limit()?);
    print_line(folder.display())?;
    for &part in CachePart::value_variants() {
        if (args.clear.as_ref()).is_some_and(|parts| parts.is_empty() || parts.contains(&part)) {
            part.clear(&folder)?;
        }
        let (name, remark) = match part {
            CachePart::Kernels => ("kernels", format!(", of at most {}", limit / 1_000_000)),
            CachePart::Profiles => ("profiles", String::new()),
            CachePart::Nvrtc => ("nvrtc", String::new()),
        };
        let sizes = part.sizes(&folder);
        let (count, megabytes) = (sizes.len(), sizes.iter().sum::<u64>() as f64 / 1e6);
        print_line(format!(
            "{name:<9}{count:>7} files{megabytes:>9.1} MB{remark}"
        ))?;
    }
    Ok(())
}
