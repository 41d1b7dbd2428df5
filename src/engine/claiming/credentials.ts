import type { Result } from '../../model/effects.js'
import { type KeyRecord, WHOLE } from '../../model/record.js'
import { NOTE_LIFETIME, noteTenant } from '../storage/notes.js'
import type { Payloads, Sealed } from '../storage/payloads.js'
import type { Records } from '../storage/records.js'
import type { KeyId } from '../storage/store.js'

const MOST_REMEMBERED = 10_000

/**
 * What the work's answer shows of the caller's credential. `rejected`: nothing, and the request was turned down.
 * `unclear`: nothing, and the work may have had its effect.
 */
export type Reception = 'accepted' | 'rejected' | 'unclear'

/** What is stored of the answers to a credential that the work has never accepted. */
const STRANGERS = { keptBytes: 512, brieflyKeptBytes: 4096, brieflyMs: 86_400_000 } as const

/**
 * Where the tenant is a credential that only the work itself checks, anybody can make one up. A note for each says
 * that the work has once accepted it.
 */
export class Credentials {
  private readonly accepted = new Set<string>()

  constructor(private readonly records: Records) {}

  /** Writes the note, unless this process knows that it is there. */
  async accept(tenant: string): Promise<void> {
    if (this.accepted.has(tenant)) return
    this.remember(tenant)
    await this.records
      .writeNote(acceptanceOf(tenant), 1, NOTE_LIFETIME, undefined)
      .catch(() => this.accepted.delete(tenant))
  }

  /** True also if the store cannot say, so that no real caller loses a response to an outage. */
  async wasAccepted(tenant: string): Promise<boolean> {
    if (this.accepted.has(tenant)) return true
    const note = await this.records.readNote(acceptanceOf(tenant)).catch(() => undefined)
    if (note?.value) this.remember(tenant)
    return !note || Boolean(note.value)
  }

  private remember(tenant: string): void {
    if (this.accepted.size === MOST_REMEMBERED) this.accepted.clear()
    this.accepted.add(tenant)
  }
}

/**
 * Little is kept for a credential that the work has never accepted. A key that may have paid stays taken. Undefined if
 * the ending is stored as anybody's is.
 */
export async function sealForStranger(
  { credentials, payloads }: { readonly credentials: Credentials; readonly payloads: Payloads },
  claimed: KeyRecord,
  ending: Result,
  reception: Reception,
): Promise<{ readonly ending: Result; readonly sealed?: Sealed } | undefined> {
  if (reception === 'accepted') return void credentials.accept(claimed.tenant)
  if (ending.outcome === 'not-executed') return undefined
  const { payload } = ending
  const isRejection = reception === 'rejected' && ending.outcome === 'executed'
  const isShort = !payload || payload.length <= STRANGERS.keptBytes
  if ((isShort && !isRejection) || (await credentials.wasAccepted(claimed.tenant))) return undefined
  const brief = isRejection ? { ...ending, keptMs: STRANGERS.brieflyMs } : ending
  if (isShort) return { ending: brief }
  if (payload.length > STRANGERS.brieflyKeptBytes) return { ending: { ...brief, payload: undefined } }
  return { ending: brief, sealed: payloads.sealInChunks(claimed, WHOLE, payload, STRANGERS.brieflyMs) }
}

/** The note that says that the work has accepted this tenant. */
export function acceptanceOf(tenant: string): KeyId {
  return { tenant: noteTenant('accepted'), key: tenant }
}
