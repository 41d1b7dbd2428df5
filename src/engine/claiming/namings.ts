/**
 * Every naming that a service has used, kept in a note. A naming says how a tenant's stored name is made, so after a
 * change of settings the keys from before are found by trying the others.
 *
 * A naming is noted, and the store's fence raised, before any work runs under it. A claim that landed before that is
 * found by the newcomer's look. A later one is answered with a new fence, so its process reads the note again. Either
 * way, of two claims on one key under two namings, at least one sees the other.
 */
import { FencedCache } from '../storage/fenced-cache.js'
import { NOTE_LIFETIME, noteTenant } from '../storage/notes.js'
import type { Records } from '../storage/records.js'
import type { KeyId } from '../storage/store.js'
import type { Service } from './service.js'

/** For each entry, whether the fence has been raised for it. Version 0.2.0 wrote a time, which counts as `NOTED`. */
type Note = Readonly<Record<string, number>>
const NOTED = 1
const FENCED = 0

interface Entries {
  readonly namings: readonly string[]
  /** The gateway lists in the same note the settings that its markers' names depend on. Each is a JSON object. */
  readonly markings: readonly string[]
  /** The entries that every process of the service is bound to learn of. */
  readonly fenced: ReadonlySet<string>
}

export class Namings {
  private readonly cache = new FencedCache(() => this.read())
  private readonly adding = new Map<string, Promise<void>>()

  constructor(
    private readonly records: Records,
    private readonly service: Service,
  ) {}

  /** The entries as of the store's answer that had this fence. `own` is added first, if it is new. */
  at(fence: number | undefined, own?: string): Entries | Promise<Entries> {
    const including = (entries: Entries): Entries | Promise<Entries> =>
      own === undefined || entries.fenced.has(own) ? entries : this.add(own).then(() => this.cache.at(fence))
    const entries = this.cache.at(fence)
    return entries instanceof Promise ? entries.then(including) : including(entries)
  }

  /** Resolves once every process of the service is bound to learn of the entry. */
  add(entry: string): Promise<void> {
    const adding = this.adding.get(entry) ?? this.write(entry).finally(() => this.adding.delete(entry))
    this.adding.set(entry, adding)
    return adding
  }

  /** It takes two writes, so that if this process dies between the note and the fence, the next one raises it. */
  private async write(entry: string): Promise<void> {
    const id = idOf(this.service.name)
    let seen = await this.records.readNote<Note>(id)
    const mark = async (stage: number, raisesFence: boolean): Promise<boolean> => {
      const note = { ...seen.value, [entry]: stage }
      const result = await this.records.writeNote<Note>(id, note, NOTE_LIFETIME, seen.revision, { raisesFence })
      seen = result
      return result.written
    }
    let isRaised = false
    while (seen.value?.[entry] !== FENCED) {
      const isInTheNote = seen.value?.[entry] !== undefined
      if ((isRaised && isInTheNote) || isOnlyMarking(entry, seen.value)) await mark(FENCED, false)
      else isRaised = await mark(NOTED, true)
    }
    this.cache.forget()
  }

  private async read(): Promise<Entries> {
    const notes = await Promise.all(
      this.service.names.map(async (name) => (await this.records.readNote<Note>(idOf(name))).value ?? {}),
    )
    const [own = {}] = notes
    const entries = [...new Set(notes.flatMap(Object.keys))]
    return {
      namings: entries.filter((entry) => !isMarking(entry)),
      markings: entries.filter(isMarking),
      fenced: new Set(entries.filter((entry) => own[entry] === FENCED)),
    }
  }
}

/** A naming starts with a header's name, or with `@`. */
export function isMarking(entry: string): boolean {
  return entry.startsWith('{')
}

/** Whoever has a marking has noted it. So with no other in the note, there is nobody to tell. */
function isOnlyMarking(entry: string, note: Note = {}): boolean {
  return isMarking(entry) && Object.keys(note).every((other) => other === entry || !isMarking(other))
}

function idOf(service: string): KeyId {
  return { tenant: noteTenant('namings'), key: service }
}
