//! The built-in specs and templates as files, to read or to start a new one from.

use super::files::Layer;
use super::lookup::nearest;
use super::source::is_name_character;
use crate::error::{Error, Result};

#[derive(Clone)]
pub struct BuiltIn {
    /// Within a folder for `--specs`.
    pub path: String,
    pub text: String,
}

impl BuiltIn {
    pub fn all() -> Result<Vec<Self>> {
        let files = Layer::embedded()?.into_files().map(|file| Self {
            path: file.label.trim_start_matches("specs/").into(),
            text: file.text,
        });
        Ok(files.collect())
    }

    /// By a spec's name, or by the end of any file's path.
    pub fn find(all: &[Self], name: &str) -> Result<Self> {
        let ending = format!("/{}", name.trim_start_matches("specs/").to_lowercase());
        let is_it = |it: &&Self| {
            let path = format!("/{}", it.path);
            path.ends_with(&ending) || path.trim_end_matches(".toml").ends_with(&ending)
        };
        match Vec::from_iter(all.iter().filter(is_it))[..] {
            [file] => Ok(file.clone()),
            // As with `quantize --format`.
            [format, mix] if mix.path.starts_with("mixes/") => Ok(format.clone()),
            [] => {
                let names = Vec::from_iter(all.iter().map(|it| it.name()));
                Err(Error::Usage(format!(
                    "no built-in spec or template is called {name}; the nearest is {}, and \
                     `kgen specs` lists them",
                    nearest(&name.to_lowercase(), &names)
                )))
            }
            ref several => Err(Error::Usage(format!(
                "{name} may be {}; give the path",
                Vec::from_iter(several.iter().map(|it| &*it.path)).join(" or ")
            ))),
        }
    }

    fn name(&self) -> &str {
        let file = self.path.rsplit('/').next().unwrap_or_default();
        file.trim_end_matches(".toml")
    }

    /// A text at the top of a spec.
    pub fn key(&self, key: &str) -> Option<&str> {
        let mut top = self.text.lines().take_while(|line| !line.starts_with('['));
        let rest = top.find_map(|line| line.strip_prefix(key)?.strip_prefix(" = \""))?;
        rest.split('"').next()
    }

    /// The file, and a variant's core after it. Under a `name` they stand beside the built-in ones,
    /// and otherwise in their place.
    pub fn copy(mut self, all: &[Self], name: Option<&str>) -> Result<Vec<Self>> {
        let core = self.key("core").map(|core| Self::find(all, core));
        let mut core = core.transpose()?;
        if let Some(name) = name {
            self.rename(name)?;
            if let Some(core) = &mut core {
                let old = core.name().to_owned();
                let new = format!("{name}.{}", old.split_once('.').unwrap_or_default().1);
                self.text = self.text.replace(&old, &new);
                core.path = core.path.replace(&old, &new);
            }
        }
        Ok([self].into_iter().chain(core).collect())
    }

    /// It also gives up what files know the original by.
    fn rename(&mut self, name: &str) -> Result<()> {
        let Some((kind, _)) = (self.path.split_once('/')).filter(|it| it.0 != "templates") else {
            return Err(Error::Usage(
                "a template's copy replaces the built-in one, so it keeps its name; drop --name"
                    .into(),
            ));
        };
        if name.is_empty() || !name.chars().all(is_name_character) {
            return Err(Error::Usage(format!(
                "a name has letters, digits and underscores, unlike `{name}`"
            )));
        }
        let renamed = |line: &str| match line.split_once(" = ") {
            Some(("name", _)) => format!("name = \"{name}\"\n"),
            Some(("names", _)) => format!("names = [\"{name}\"]\n"),
            Some(("ggml_type" | "safetensors_type", _)) => String::new(),
            _ => format!("{line}\n"),
        };
        self.text = self.text.lines().map(renamed).collect();
        self.path = format!("{kind}/{}.toml", name.to_lowercase());
        Ok(())
    }
}
