import { findProgram, PACKAGES } from '../../harness/programs.js'

export default function setup() {
  const missing = Object.entries(PACKAGES).filter(([name]) => !findProgram(name))
  if (missing.length === 0) return
  const notice = `The suites that need ${missing.map(([name]) => name).join(', ')} are left out, because those are not on the PATH.
On Debian or Ubuntu: apt-get install ${missing.map(([, debian]) => debian).join(' ')}`
  if (process.env.CI) throw new Error(`${notice}\nUnder CI, every suite must run.`)
  return () => console.warn(`\n${notice}\n`)
}
