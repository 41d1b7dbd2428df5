/** Fingerprints and spellings, worked out with no break. */
import { spellJson } from '../../src/fingerprint/canonical.js'
import { atOnce } from '../../src/fingerprint/paced.js'
import { fingerprinter } from '../../src/fingerprint/request.js'

export const fingerprintRequest = (request, comparison) => atOnce(fingerprinter(request, comparison))(request.url)

export const canonicalJson = (text, maxDepth, ignored?) => atOnce(spellJson(text, maxDepth, ignored))
