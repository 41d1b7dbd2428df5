import type { Parts } from '../parts.js'
import { SLOWEST_CLOCK_RATE, sleep } from '../runtime.js'
import { entryOf, isMarking, type Marking, markingIn } from '../storage/markings.js'
import { NOTE_LIFETIME, noteTenant } from '../storage/notes.js'
import type { KeyId } from '../storage/store.js'
import type { Service } from './service.js'

/** A new naming is first used this long after it was noted. */
const NOTICE_MS = 1000
/** No claim is checked against an older reading of the note. */
const FRESH_MS = SLOWEST_CLOCK_RATE * NOTICE_MS

/** For each naming, and each marking's entry, the store's time when it was first used. */
type Note = Readonly<Record<string, number>>

/**
 * Every naming that a service has used, kept in a note. A naming says how a tenant's stored name is made, so after a
 * change of settings the keys from before are found by trying the others. The note lists the service's markings in
 * the same way, so that they take no reading of their own.
 */
export class Namings {
  private known: readonly string[] = []
  private markings: readonly Marking[] = []
  /** For each naming, the time on this process's clock from which every other process knows of it. */
  private readonly knownToAllAt = new Map<string, number>()
  private readAt = Number.NEGATIVE_INFINITY
  private reading: { readonly startedAt: number; readonly done: Promise<void> } | undefined

  constructor(
    private readonly parts: Pick<Parts, 'runtime' | 'records'>,
    private readonly service: Service,
  ) {}

  /** Starts a reading beside a claim, so that the claim need not wait for one afterwards. */
  prefetch(): void {
    if (!this.reading && this.parts.runtime.now() - this.readAt > NOTICE_MS / 2) this.read().catch(() => {})
  }

  /** All the namings, if they can be had at once. `own` is the one that the claim was made under, if others need telling. */
  cached(own: string | undefined): readonly string[] | undefined {
    const now = this.parts.runtime.now()
    const isKnownToAll = own === undefined || now >= (this.knownToAllAt.get(own) ?? Infinity)
    return isKnownToAll && now - this.readAt < FRESH_MS ? this.known : undefined
  }

  /**
   * The same, however long it takes. The first claim under a new naming waits until every other process must have
   * read of it. So of two claims on one key under two namings, at least one sees the other.
   */
  async all(own: string | undefined): Promise<readonly string[]> {
    const { runtime } = this.parts
    if (own !== undefined) {
      if (!this.knownToAllAt.has(own)) await this.add(own)
      const waitMs = (this.knownToAllAt.get(own) ?? 0) - runtime.now()
      if (waitMs > 0) await sleep(runtime, waitMs)
    }
    const oldest = runtime.now() - FRESH_MS
    if (this.readAt <= oldest) await (this.reading && this.reading.startedAt > oldest ? this.reading.done : this.read())
    return this.known
  }

  /** All the markings, once every other process must have read of this one. */
  async allMarkings(own: Marking): Promise<readonly Marking[]> {
    const entry = entryOf(own)
    if (!this.cached(entry)) await this.all(entry)
    return this.markings
  }

  async addMarking(marking: Marking): Promise<void> {
    const entry = entryOf(marking)
    if (!this.knownToAllAt.has(entry)) await this.add(entry)
  }

  async add(naming: string): Promise<void> {
    const { records } = this.parts
    const id = idOf(this.service.name)
    let seen = await records.readNote<Note>(id)
    while (seen.value?.[naming] === undefined) {
      seen = await records.writeNote(id, { ...seen.value, [naming]: seen.now }, NOTE_LIFETIME, seen.revision)
    }
    this.learn(seen.value, seen.now)
  }

  private read(): Promise<void> {
    const { runtime, records } = this.parts
    const startedAt = runtime.now()
    const done = Promise.all(this.service.names.map((name) => records.readNote<Note>(idOf(name))))
      .then((notes) => {
        for (const { value, now } of notes) this.learn(value ?? {}, now)
        this.readAt = Math.max(this.readAt, startedAt)
      })
      .finally(() => {
        if (this.reading?.done === done) this.reading = undefined
      })
    this.reading = { startedAt, done }
    return done
  }

  private learn(note: Note, storeNow: number): void {
    // Whoever adds a later marking reads the first as it does so, so nobody needs time to learn of that one.
    const firstMarking = Object.keys(note).find(isMarking)
    for (const [naming, since] of Object.entries(note)) {
      if (this.knownToAllAt.has(naming)) continue
      // The note was dated just before it was written, so a young one gets the whole wait from now.
      const isYoung = storeNow - since < 10 * NOTICE_MS && naming !== firstMarking
      this.knownToAllAt.set(naming, this.parts.runtime.now() + (isYoung ? NOTICE_MS : 0))
      if (isMarking(naming)) this.markings = [...this.markings, markingIn(naming)]
      else this.known = [...this.known, naming]
    }
  }
}

function idOf(service: string): KeyId {
  return { tenant: noteTenant('namings'), key: service }
}
