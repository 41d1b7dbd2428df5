import type { KeyRecord } from '../../model/record.js'

/** Says whose key this is, and how to mend the set-up. It is for the developer who meets it. */
export function otherServiceAdvice({ service }: KeyRecord, own: string): string {
  return (
    `This key belongs to the service "${service}", so "${own}" did not run. ` +
    `If they are two services, give each a name, and "${own}" keys of its own with the option namespace (gateway: --namespace). ` +
    `If "${service}" was renamed, list it in formerNames (gateway: --former-name).`
  )
}
