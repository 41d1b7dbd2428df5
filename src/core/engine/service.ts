import type { KeyRecord, Terms } from '../model/record.js'
import { checkName } from '../options.js'
import type { EngineOptions } from './settings.js'

/** What a service is called when the user gives it no name. */
const DEFAULT_NAMES = ['http', 'once', 'gateway']

/** Who this engine is, among the services that share its store. */
export class Service {
  readonly name: string
  /** Its name, and then its former ones. */
  readonly names: readonly string[]
  readonly namespace: string | undefined

  constructor(kind: Terms['kind'], options: Pick<EngineOptions, 'name' | 'formerNames' | 'namespace'>) {
    const { name = kind, formerNames = [], namespace } = options
    if (!Array.isArray(formerNames)) throw new TypeError("formerNames is not a list: write formerNames: ['old-name']")
    this.name = checkName('name', name)
    this.names = [...new Set([this.name, ...formerNames.map((former) => checkName('each of formerNames', former))])]
    this.namespace = namespace === undefined ? undefined : checkName('namespace', namespace)
  }

  /** Version 0.1.0 did not tell services apart, so a key that it made is anybody's. */
  owns(record: KeyRecord): boolean {
    return !record.rules || this.names.includes(record.service)
  }

  /**
   * Whether a key outside this service's namespace is surely not one that it made before it had the namespace.
   * A key of a service with no name may be, because a service often gets its name and its namespace together.
   */
  disowns(record: KeyRecord): boolean {
    return this.namespace !== undefined && !this.owns(record) && !DEFAULT_NAMES.includes(record.service)
  }

  /** The queues of one kind of background work. Keys are put in the first, and may still be in the others. */
  queuesFor(work: string): [string, ...string[]] {
    return this.names.map((name) => `${name}\n${work}`) as [string, ...string[]]
  }
}
