/** Every feature through each interface, beside a baseline, in one table. */
import { cleanUp } from '../../harness/processes.js'
import type { Timing, Verdict } from '../rounds.js'
import { batches, once, orms, steps } from './operations.js'
import { admin, commands } from './operator.js'
import { adapters, client, gateway, inputs, options } from './requests.js'
import { HEAD, type Section } from './table.js'

const SECTIONS: Record<string, Section> = {
  adapters,
  inputs,
  options,
  once,
  steps,
  batches,
  orms,
  gateway,
  client,
  commands,
  admin,
}
/** There are over a hundred things to time, so each has this share of the usual round. */
const SHARE_OF_A_ROUND = 0.04

export async function wide({ roundMs }: Timing, names = Object.keys(SECTIONS)): Promise<Verdict[]> {
  console.log(`\n${HEAD}`)
  for (const name of names) {
    const section = SECTIONS[name]
    if (!section) throw new Error(`There is no section ${name}. There are: ${Object.keys(SECTIONS).join(', ')}`)
    await section(SHARE_OF_A_ROUND * roundMs)
    cleanUp()
  }
  return []
}
