//! The tokens that a grammar allows next.

use llguidance::Matcher;

use crate::sampling::Mask;

/// Moves `matcher` past `tokens`. Gives the mask there, and then the one after each of `drafts`,
/// for as long as those are allowed.
pub fn masks_after(
    matcher: &mut Matcher,
    tokens: &[u32],
    drafts: &[u32],
) -> Result<Vec<Mask>, String> {
    let mut last = mask_after(matcher, tokens)?;
    let (mut masks, mut ahead) = (vec![last.clone()], None);
    for &draft in drafts {
        let bits = last.get(draft as usize / 32).unwrap_or(&0);
        if bits >> (draft % 32) & 1 == 0 {
            break;
        }
        last = mask_after(ahead.get_or_insert_with(|| matcher.clone()), &[draft])?;
        masks.push(last.clone());
    }
    Ok(masks)
}

fn mask_after(matcher: &mut Matcher, tokens: &[u32]) -> Result<Mask, String> {
    for &token in tokens {
        if !matcher.is_stopped() {
            matcher.consume_token(token).map_err(|it| it.to_string())?;
        }
    }
    let allowed = matcher.compute_mask_or_eos().map_err(|it| it.to_string())?;
    Ok(allowed.as_slice().to_vec())
}
