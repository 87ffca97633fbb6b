//! `kgen specs`: lists, prints or copies the built-in specs and templates.

use std::path::PathBuf;

use clap::Args;

use super::Session;
use super::console::{print, print_line};
use super::output::prepare_output;
use crate::error::{Error, Result};
use crate::spec::BuiltIn;
use crate::whole_file::write_whole;

#[derive(Args)]
pub struct SpecsArgs {
    /// A spec's name, or a path from the list, to print [default: list them all]
    #[arg(value_name = "SPEC")]
    spec: Option<String>,
    /// Copy it into DIR, for --specs, with its core if it is a variant
    #[arg(long, value_name = "DIR", requires = "spec")]
    copy: Option<PathBuf>,
    /// The copy's name [default: the same, so that it replaces the built-in one]
    #[arg(long, value_name = "NAME", requires = "copy")]
    name: Option<String>,
}

pub fn specs(session: &Session, args: &SpecsArgs) -> Result<()> {
    let all = BuiltIn::all()?;
    let Some(spec) = &args.spec else {
        return all.iter().try_for_each(|file| {
            let line = format!(
                "{:<32} {}",
                file.path,
                file.key("summary").unwrap_or_default()
            );
            print_line(line.trim_end())
        });
    };
    let file = BuiltIn::find(&all, spec)?;
    let Some(folder) = &args.copy else {
        return print(file.text);
    };
    prepare_output(Some(folder), &session.specs)?;
    let copies = file.copy(&all, args.name.as_deref())?;
    let paths = Vec::from_iter(copies.iter().map(|it| folder.join(&it.path)));
    if let Some(taken) = paths.iter().find(|it| it.exists()) {
        return Err(Error::Usage(format!(
            "{} exists; remove it, or choose another --name",
            taken.display()
        )));
    }
    for (path, copy) in paths.iter().zip(&copies) {
        write_whole(path, copy.text.as_bytes())?;
    }
    paths.iter().try_for_each(|path| print_line(path.display()))
}
