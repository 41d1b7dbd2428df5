/**
 * Where the tenant is a credential that only the upstream checks, anybody can make one up. So little is stored for a
 * credential until the upstream has once accepted it, which a note then says.
 */
import { BoundedMap } from '../../engine/bounded-map.js'
import type { Reception, Sealer } from '../../engine/claiming/request.js'
import { acceptanceOf } from '../../engine/storage/markers.js'
import { NOTE_LIFETIME } from '../../engine/storage/notes.js'
import type { Payloads } from '../../engine/storage/payloads.js'
import type { Records } from '../../engine/storage/records.js'
import type { Result } from '../../model/effects.js'
import { type KeyRecord, WHOLE } from '../../model/record.js'

const MOST_REMEMBERED = 10_000
const KEPT_BYTES = 512
const BRIEFLY_KEPT_BYTES = 4096
const BRIEFLY_MS = 86_400_000

export class Strangers {
  private readonly accepted = new BoundedMap<string, true>(MOST_REMEMBERED)

  constructor(
    private readonly records: Records,
    private readonly payloads: Payloads,
  ) {}

  /** A key that may have paid stays taken, whatever becomes of its answer. */
  async seal(claimed: KeyRecord, ending: Result, reception: Reception): ReturnType<Sealer> {
    if (reception === 'accepted') return void this.accept(claimed.tenant)
    if (ending.outcome === 'not-executed') {
      const isKnown = ending.keptMs === undefined && (await this.wasAccepted(claimed.tenant))
      return isKnown ? undefined : { ending: { ...ending, keptMs: BRIEFLY_MS } }
    }
    const { payload } = ending
    const isRejection = reception === 'rejected' && ending.outcome === 'executed'
    const isShort = !payload || payload.length <= KEPT_BYTES
    if ((isShort && !isRejection) || (await this.wasAccepted(claimed.tenant))) return undefined
    const brief = isRejection ? { ...ending, keptMs: BRIEFLY_MS } : ending
    if (isShort) return { ending: brief }
    if (payload.length > BRIEFLY_KEPT_BYTES) return { ending: { ...brief, payload: undefined } }
    return { ending: brief, sealed: this.payloads.sealInChunks(claimed, WHOLE, payload, BRIEFLY_MS) }
  }

  /** Writes the note, unless this process knows that it is there. */
  private async accept(tenant: string): Promise<void> {
    if (this.accepted.has(tenant)) return
    this.accepted.set(tenant, true)
    await this.records
      .writeNote(acceptanceOf(tenant), 1, NOTE_LIFETIME, undefined)
      .catch(() => this.accepted.delete(tenant))
  }

  /** True also if the store cannot say, so that no real caller loses a response to an outage. */
  private async wasAccepted(tenant: string): Promise<boolean> {
    if (this.accepted.has(tenant)) return true
    const note = await this.records.readNote(acceptanceOf(tenant)).catch(() => undefined)
    if (note?.value) this.accepted.set(tenant, true)
    return !note || Boolean(note.value)
  }
}
