/**
 * A tenant's stored name is its own, then `|@namespace`, then `|header=value` for each account header that the request
 * has. A naming is the list of those parts, without their values.
 */

import { isNoteTenant } from '../storage/notes.js'
import { isStorableName } from '../storage/store.js'
import type { Alias } from './request.js'

/** By lower-case name. */
export type HeaderOf = (name: string) => string | undefined

export function namingOf(namespace: string | undefined, accountHeaders: readonly string[]): string {
  const headers = [...new Set(accountHeaders.map((name) => name.toLowerCase()))].sort()
  return [...(namespace === undefined ? [] : [`@${escaped(namespace)}`]), ...headers].join('|')
}

/** Undefined for a name that cannot be stored. */
export function storedTenant(tenant: string, naming: string, header: HeaderOf): string | undefined {
  const name = naming ? escaped(tenant) + suffixOf(naming, header, true) : tenant
  return isStorableName(name) && !isNoteTenant(name) ? name : undefined
}

/** The tenant's own name, from the one that was stored under this naming. */
export function givenTenant(stored: string, naming: string): string {
  return naming ? decodeURIComponent(stored.replace(/\|.*/s, '')) : stored
}

/** No tenant's own name starts with this, so none can pass for another's stored name. */
const WHOLE_NAME = '\x01'

/** How a call with no headers can name a stored tenant: by its own name, unless account headers are part of it. */
export function callableTenant(stored: string, naming: string): string {
  const given = givenTenant(stored, naming)
  return storedTenant(given, naming, () => undefined) === stored ? given : WHOLE_NAME + stored
}

/** The stored name, if `callableTenant` had to give it whole. */
export function wholeNameIn(callable: string | undefined): string | undefined {
  const stored = typeof callable === 'string' && callable.startsWith(WHOLE_NAME) ? callable.slice(1) : ''
  return stored.includes('|') && !isNoteTenant(stored) ? stored : undefined
}

/** Whether a tenant that a caller gives already has a part that this naming adds. */
export function looksStored(tenant: string, naming: string): boolean {
  return (
    naming !== '' && naming.split('|').some((part) => tenant.includes(part.startsWith('@') ? `|${part}` : `|${part}=`))
  )
}

/** The part of a stored name that the account headers give, in one spelling. */
export function accountOf(naming: string, header: HeaderOf): string {
  return naming && suffixOf(naming, withHost(header, hostSpellings(header('host'))[0]), false)
}

/**
 * Every other stored name that this caller has had. `tenants` are its own name and its former ones, and `namings` all
 * those that the service has used.
 */
export function aliasesOf(
  tenants: readonly string[],
  ownNaming: string,
  namings: readonly string[],
  header: HeaderOf,
): Alias[] {
  const own = storedTenant(tenants[0] ?? '', ownNaming, header)
  const aliases: Alias[] = []
  for (const naming of new Set([ownNaming, ...namings])) {
    const hasHost = naming.includes('host') && naming.split('|').includes('host')
    const spellings = hasHost ? hostSpellings(header('host')).map((host) => withHost(header, host)) : [header]
    for (const name of tenants) {
      for (const spelling of spellings) {
        const tenant = storedTenant(name, naming, spelling)
        if (tenant === undefined || tenant === own) continue
        aliases.push({ tenant, naming, isSameAccount: accountOf(naming, header) === accountOf(ownNaming, header) })
      }
    }
  }
  return aliases
}

function suffixOf(naming: string, header: HeaderOf, withNamespace: boolean): string {
  let suffix = ''
  for (const part of naming.split('|')) {
    const value = part.startsWith('@') ? undefined : header(part)
    if (value) suffix += `|${part}=${escaped(part === 'host' ? value.toLowerCase() : value)}`
    else if (part.startsWith('@') && withNamespace) suffix += `|${part}`
  }
  return suffix
}

/** One host with and without a final dot and a default port. The plainest comes first. */
function hostSpellings(host: string | undefined): (string | undefined)[] {
  const [, name, port] = /^(.+?)\.?(:\d*)?$/.exec(host ?? '') ?? []
  if (name === undefined) return [undefined]
  const ports = port === undefined || [':', ':443', ':80'].includes(port) ? ['', ':443', ':80'] : [port]
  return ports.flatMap((spelled) => [name + spelled, `${name}.${spelled}`])
}

function withHost(header: HeaderOf, host: string | undefined): HeaderOf {
  return (name) => (name === 'host' ? host : header(name))
}

/** A part of a stored name, in which `|` separates the parts. */
export function escaped(text: string): string {
  return text.replace(/[%|]/g, encodeURIComponent)
}
