import { isStorableName } from '../../engine/storage/store.js'
import { HEADER_NAME, httpUrl } from '../values.js'

/** A way to tell whose key it is, with everything that decides the tenants' names. */
export type TenantSpec =
  | { readonly kind: 'whoami'; readonly path: string; readonly pointer: string }
  | { readonly kind: 'api-key' | 'header'; readonly header: string }
  | { readonly kind: 'jwt'; readonly claim: string; readonly issuer: string | undefined }
  | { readonly kind: 'forward-auth'; readonly url: URL; readonly header: string }
  | { readonly kind: 'fixed'; readonly name: string }

/** The settings that fill in what a spec leaves out. */
export interface SpecDefaults {
  readonly whoamiPointer: string
  readonly jwtClaim: string
  readonly jwtIssuer?: string | undefined
  readonly authTenantHeader: string
}

export const SPEC_FORMS = 'whoami:/PATH, api-key:HEADER, jwt, forward-auth:URL, header:HEADER or fixed:NAME'

/** Undefined for text that is no spec. What follows a `#` overrules a default, so that two specs can differ in it. */
export function parseSpec(text: string): ((defaults: SpecDefaults) => TenantSpec) | undefined {
  const [, kind, argument = ''] = /^([a-z-]+)(?::\s*(.+))?$/.exec(text) ?? []
  const [target = '', detail] = argument.split(/#(.*)/s, 2)
  switch (kind) {
    case 'whoami':
      if (!/^\/[!-~]*$/.test(target)) return undefined
      return ({ whoamiPointer }) => ({ kind, path: target, pointer: asPointer(detail || whoamiPointer) })
    case 'api-key':
    case 'header':
      return HEADER_NAME.test(argument) ? () => ({ kind, header: argument.toLowerCase() }) : undefined
    case 'jwt': {
      // A claim's name may be a URL, with a `#` of its own.
      const [claim, issuer] = argument.split(/ from (.*)/s, 2)
      return ({ jwtClaim, jwtIssuer }) => ({ kind, claim: claim || jwtClaim, issuer: issuer || jwtIssuer })
    }
    case 'forward-auth': {
      const url = httpUrl(target)
      if (!url || (detail && !HEADER_NAME.test(detail))) return undefined
      return ({ authTenantHeader }) => ({ kind, url, header: detail?.toLowerCase() || authTenantHeader })
    }
    case 'fixed':
      return isStorableName(argument) ? () => ({ kind, name: argument }) : undefined
    default:
      return undefined
  }
}

/** A spec as it is noted in the store, and as `parseSpec` reads it. Two specs with the same text give the same names. */
export function specText(spec: TenantSpec): string {
  switch (spec.kind) {
    case 'whoami':
      return `whoami:${spec.path}#${spec.pointer}`
    case 'api-key':
    case 'header':
      return `${spec.kind}:${spec.header}`
    case 'jwt':
      return `jwt:${spec.claim} from ${spec.issuer}`
    case 'forward-auth':
      // The endpoint may move to another host without renaming anybody, and its query may hold a secret.
      return `forward-auth:http://HOST${spec.url.pathname}#${spec.header}`
    case 'fixed':
      return `fixed:${spec.name}`
  }
}

/** Whether a spec was pasted from the gateway's advice with a blank still to be filled in. */
export function hasPlaceholder(spec: TenantSpec): boolean {
  if (spec.kind === 'forward-auth') return spec.url.host === 'host'
  return spec.kind === 'api-key' && spec.header === 'header'
}

function asPointer(field: string): string {
  return field.startsWith('/') ? field : `/${field}`
}
