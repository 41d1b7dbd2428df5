/** Makes an ending's payload ready to be stored. */
import type { Ending } from '../model/endings.js'
import type { AttemptRecord, KeyRecord } from '../model/record.js'
import { PARTS_MARGIN_MS } from '../model/states.js'
import { type Reception, STRANGERS } from './credentials.js'
import type { Parts } from './parts.js'

type SealingParts = Pick<Parts, 'credentials' | 'results'>

/** An ending whose payload is sealed. If that refers to chunks, they must be saved before it. */
export type Sealed = Ending & { readonly saveChunks?: (() => Promise<void>) | undefined }

/** Little is kept for a credential that the work has never accepted. A key that may have paid stays taken. */
export async function sealRefusal(
  parts: SealingParts,
  claimed: KeyRecord,
  ending: Ending,
  reception: Reception,
): Promise<Sealed> {
  if (ending.outcome === 'not-executed') return ending
  const { credentials, results } = parts
  const { payload } = ending
  const isRejection = reception === 'rejected' && ending.outcome === 'executed'
  const isShort = !payload || payload.length <= STRANGERS.keptBytes
  if ((isShort && !isRejection) || (await credentials.wasAccepted(claimed.tenant))) return seal(parts, claimed, ending)
  const brief = isRejection ? { ...ending, keptMs: STRANGERS.brieflyMs } : ending
  if (payload && payload.length > STRANGERS.brieflyKeptBytes) return { ...brief, payload: undefined }
  if (isShort) return seal(parts, claimed, brief)
  return { ...brief, ...results.sealInChunks(claimed, payload, STRANGERS.brieflyMs) }
}

export function seal(parts: SealingParts, claimed: KeyRecord, ending: Ending): Sealed {
  if (ending.outcome === 'not-executed' || !ending.payload) return ending
  const { retentionMs } = (claimed.attempt as AttemptRecord).terms
  const lifetime = ending.outcome === 'executed' ? retentionMs : retentionMs + PARTS_MARGIN_MS
  return { ...ending, ...parts.results.seal(claimed, ending.payload, lifetime) }
}
