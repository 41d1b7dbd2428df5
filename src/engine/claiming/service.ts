import type { Definition, KeyRecord, Terms } from '../../model/record.js'
import { checkName } from '../options.js'
import type { EngineOptions } from '../settings.js'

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
    if (namespace !== undefined && options.name === undefined) {
      throw new TypeError(
        `namespace needs a name, because services with none are taken for one, and find each other's keys. Give this service its own. If it has keys already, add formerNames: ['${kind}']`,
      )
    }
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

  /** Each version of a defined operation has its own, so a process never meets a key that it has no code for. */
  queuesOf({ name, version }: Pick<Definition, 'name' | 'version'>): [string, ...string[]] {
    return this.queuesFor(version === 1 ? `resume ${name}` : `resume ${name}\nversion ${version}`)
  }
}

/**
 * Any service with no name may have made a key under a default name, so no reconciler takes it up. Version 0.1.0 gave
 * such keys to the reconciler of that name, so its keys still go there.
 */
export function isOfNoService({ service, rules }: KeyRecord): boolean {
  return rules !== undefined && DEFAULT_NAMES.includes(service)
}

/** The defined operation whose queue this is, if it is one's. */
export function definitionIn(queue: string): Pick<Definition, 'name' | 'version'> | undefined {
  const [, name, version = 1] = /\nresume ([^\n]+)(?:\nversion (\d+))?$/.exec(queue) ?? []
  return name === undefined ? undefined : { name, version: Number(version) }
}

/** Says whose key this is, and how to mend the set-up. It is for the developer who meets it. */
export function otherServiceAdvice({ service }: KeyRecord, own: string): string {
  return (
    `This key belongs to the service "${service}", so "${own}" did not run. ` +
    `If they are two services, give each a name, and "${own}" keys of its own with the option namespace (gateway: --namespace). ` +
    `If "${service}" was renamed, list it in formerNames (gateway: --former-name).`
  )
}
