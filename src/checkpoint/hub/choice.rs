//! Picks one model among the GGUF files of a repository.

use crate::checkpoint::shards::ShardName;

/// A vision projector has this word in its name.
const PROJECTOR: &str = "mmproj";
/// The name of a file with only draft blocks starts with this word.
const DRAFT: &str = "mtp";

/// A GGUF file, or the shards of one.
pub(super) struct Choice {
    /// The path within the repository, without shard numbers or extension.
    pub stem: String,
    pub files: Vec<String>,
}

impl Choice {
    /// The models among a repository's `files`.
    pub fn all(files: &[String]) -> Vec<Self> {
        let mut choices = Vec::new();
        for file in files {
            let Some(stem) = file.strip_suffix(".gguf") else {
                continue;
            };
            let (stem, files) = match ShardName::parse(file) {
                None => (stem, vec![file.clone()]),
                Some(shard) if shard.number == 1 && shard.count > 0 => {
                    (shard.stem, shard.all().collect())
                }
                Some(_) => continue,
            };
            let stem = stem.to_owned();
            choices.push(Self { stem, files });
        }
        choices.retain(Self::is_model);
        choices.sort_by(|a, b| (&a.stem, a.files.len()).cmp(&(&b.stem, b.files.len())));
        // Some repositories offer a model both whole and in shards.
        choices.dedup_by(|a, b| a.stem == b.stem);
        choices
    }

    pub fn name(&self) -> &str {
        self.stem.rsplit('/').next().unwrap_or_default()
    }

    fn is_model(&self) -> bool {
        let words = words(self.name());
        let is_companion = words.iter().any(|word| word == PROJECTOR)
            || words.first().is_some_and(|word| word == DRAFT);
        // An importance matrix is a GGUF too, but has no type in its name, as `q4_0` or `f16`.
        let is_type = |word: &String| {
            let digits = word.trim_start_matches(['i', 't', 'q', 'b', 'f']);
            digits.len() < word.len() && digits.starts_with(|c: char| c.is_ascii_digit())
        };
        let is_matrix =
            words.iter().any(|word| word.starts_with("imatrix")) && !words.iter().any(is_type);
        !is_companion && !is_matrix
    }

    /// Whether `tag` is a run of the path's words. `Q4_K` is not in `Q4_K_M`, nor `F16` in `BF16`.
    fn has(&self, tag: &str) -> bool {
        let (stem, tag) = (self.stem.to_lowercase(), tag.to_lowercase());
        let tag = tag.trim_end_matches(".gguf");
        stem.match_indices(tag).any(|(start, _)| {
            !stem[..start].ends_with(char::is_alphanumeric)
                && !stem[start + tag.len()..].starts_with(|c: char| c.is_alphanumeric() || c == '_')
        })
    }
}

/// The one model that `tag` means; otherwise those that it could mean, which may be none.
pub(super) fn choose<'a>(
    choices: &'a [Choice],
    tag: Option<&str>,
) -> Result<&'a Choice, Vec<&'a Choice>> {
    let fits = |choice: &&Choice| tag.is_none_or(|tag| choice.has(tag));
    let fitting: Vec<&Choice> = choices.iter().filter(fits).collect();
    // `Q4_K_M` means `model-Q4_K_M` rather than `model-UD-Q4_K_M`, which a longer tag can name.
    let is_plainest = |choice: &&&Choice| {
        let own = words(&choice.stem);
        (fitting.iter()).all(|other| own.iter().all(|word| words(&other.stem).contains(word)))
    };
    match fitting[..] {
        [only] => Ok(only),
        _ => (fitting.iter().find(is_plainest).copied())
            .filter(|_| tag.is_some())
            .ok_or_else(|| fitting.clone()),
    }
}

fn words(name: &str) -> Vec<String> {
    let words = name.split(['-', '.', '/']);
    words.map(str::to_lowercase).collect()
}
