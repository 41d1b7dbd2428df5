/** The tenant settings that the gateways on a store have used. One note holds them all, so each change is atomic. */
import { NOTE_LIFETIME, noteTenant } from '../../engine/storage/notes.js'
import type { Records } from '../../engine/storage/records.js'
import type { Survey } from '../../upgrade/gateway-survey.js'
import type { Settings } from '../settings.js'
import { specText, type TenantSpec } from './spec.js'

export interface History {
  readonly namings: readonly Naming[]
  /** What the store held before it had this note. */
  readonly survey?: Survey | undefined
}

/** One way of naming tenants, which a service has claimed keys under. Times are on the store's clock. */
export interface Naming {
  /** The service's name, and its other names if it was renamed. */
  readonly services: readonly string[]
  readonly namespace?: string | undefined
  /** The tenant settings that give these names, as text. */
  readonly specs: readonly string[]
  /** Its keys were claimed between these times. The naming in use has no end. */
  readonly from: number
  readonly until?: number | undefined
  /** Another has taken over, but the fence may not have been raised yet. So `until` is not final. */
  readonly isEnding?: true | undefined
}

const ID = { tenant: noteTenant('gateway'), key: 'tenants' }
const EMPTY: History = { namings: [] }

export async function readHistory(records: Records): Promise<History> {
  return (await records.readNote<History>(ID)).value ?? EMPTY
}

/** Writes what `change` makes of the history, if anything. If another write came first, it tries again. */
export async function updateHistory(
  records: Records,
  change: (history: History, now: number) => History | Promise<History>,
): Promise<History> {
  let seen = await records.readNote<History>(ID)
  for (;;) {
    const stored = seen.value ?? EMPTY
    const history = await change(stored, seen.now)
    if (JSON.stringify(history) === JSON.stringify(stored)) return history
    const result = await records.writeNote(ID, history, NOTE_LIFETIME, seen.revision)
    if (result.written) return history
    seen = result
  }
}

/**
 * Raises the fence for the service's namings that are ending, and then dates their end. From then on, each key that
 * has run under one of them can be seen, and no other will run. Any gateway may finish this for one that has died.
 */
export async function finishEndings(records: Records, rules: NamingRules): Promise<History> {
  for (;;) {
    const { value: history = EMPTY, revision } = await records.readNote<History>(ID)
    const ending = rules.ofThisService(history.namings).filter(({ isEnding }) => isEnding)
    if (ending.length === 0) return history
    const { written } = await records.writeNote(ID, history, NOTE_LIFETIME, revision, { raisesFence: true })
    if (!written) continue
    await updateHistory(records, (latest, now) => ({
      ...latest,
      namings: latest.namings.map((naming) =>
        isAmong(ending, naming) ? { ...naming, until: now, isEnding: undefined } : naming,
      ),
    }))
  }
}

/** A naming that has changed since the list was read is not among it. */
export function isAmong(namings: readonly Naming[], naming: Naming): boolean {
  return namings.some((other) => JSON.stringify(other) === JSON.stringify(naming))
}

/** What one gateway's settings make of the namings in a store. Pure: each change returns a new list. */
export class NamingRules {
  /** This gateway's own tenant setting. */
  readonly spec: string
  /** Every tenant setting that the settings speak of, this gateway's own last. */
  readonly mentioned: readonly TenantSpec[]
  private readonly names: readonly string[]

  constructor(private readonly settings: Settings) {
    const { tenant, previousTenants, sameTenantsAs, forgetTenants, name, formerNames } = settings
    this.spec = specText(tenant)
    this.mentioned = [...previousTenants, ...(sameTenantsAs ? [sameTenantsAs] : []), ...forgetTenants, tenant]
    this.names = [name, ...formerNames]
  }

  ofThisService(namings: readonly Naming[]): Naming[] {
    return namings.filter((naming) => this.belongs(naming))
  }

  /** Whether the settings say nothing of this naming, so that its keys would not be found. */
  isStrange({ specs }: Naming): boolean {
    return !this.mentioned.some((spec) => specs.includes(specText(spec)))
  }

  /** Whether the settings give up this naming's keys. */
  isForgotten({ specs }: Naming): boolean {
    return !specs.includes(this.spec) && this.settings.forgetTenants.some((spec) => specs.includes(specText(spec)))
  }

  /** Whether this gateway's naming is the only one of the service that has no end. */
  hasTakenOver(namings: readonly Naming[]): boolean {
    const open = this.ofThisService(namings).filter(({ until }) => until === undefined)
    return open.length > 0 && open.every(({ specs }) => specs.includes(this.spec))
  }

  /** Whether work may run here: every other naming has ended for good, and this gateway can find its keys. */
  isInUse(namings: readonly Naming[]): boolean {
    const isInTheWay = (naming: Naming): boolean => naming.isEnding === true || this.isStrange(naming)
    return this.hasTakenOver(namings) && !this.ofThisService(namings).some(isInTheWay)
  }

  /** When one of the service's namings last took over from another. */
  lastChange(namings: readonly Naming[]): number {
    return Math.max(0, ...this.ofThisService(namings).map(({ until }) => until ?? 0))
  }

  /** Notes the service's new name, and which settings give the same names. */
  declare(namings: readonly Naming[]): Naming[] {
    const { name, sameTenantsAs } = this.settings
    return namings.map((naming) => {
      if (!this.belongs(naming)) return naming
      const isSame = sameTenantsAs !== undefined && naming.specs.includes(specText(sameTenantsAs))
      const specs = isSame ? including(naming.specs, this.spec) : naming.specs
      return { ...naming, specs, services: including(naming.services, name) }
    })
  }

  /** Opens this gateway's naming, and begins to end the service's others. `finishEndings` must follow. */
  takeOver(namings: readonly Naming[], now: number): Naming[] {
    const isOwn = (naming: Naming): boolean => this.belongs(naming) && naming.specs.includes(this.spec)
    const all = namings.some(isOwn) ? namings : [...namings, this.naming(this.spec, now)]
    return all.map((naming) => {
      if (isOwn(naming)) return { ...naming, until: undefined, isEnding: undefined }
      return this.belongs(naming) && naming.until === undefined ? { ...naming, until: now, isEnding: true } : naming
    })
  }

  naming(spec: string, from: number, until?: number): Naming {
    return { services: this.names, namespace: this.settings.namespace, specs: [spec], from, until }
  }

  private belongs({ services }: Naming): boolean {
    return services.some((service) => this.names.includes(service))
  }
}

function including(list: readonly string[], item: string): readonly string[] {
  return list.includes(item) ? list : [...list, item]
}
