! What every Fortran test program shares. Include it before anything else.
module test
  use omp_lib
  implicit none
contains
  subroutine check(holds, what)
    logical, intent(in) :: holds
    character(*), intent(in) :: what
    if (holds) return
    print '(2a)', 'wrong: ', what
    error stop 1
  end subroutine

  ! The program's first argument, which names a scenario that `expect` runs. It is blank otherwise.
  character(32) function scenario()
    call get_command_argument(1, scenario)
  end function

  ! Runs a scenario in a new process with these settings. Some line that it prints must match the
  ! extended regular expression `wanted`, and none may match `unwanted`.
  subroutine expect(name, settings, wanted, unwanted)
    character(*), intent(in) :: name, settings, wanted
    character(*), intent(in), optional :: unwanted
    character(4096) :: program
    character(:), allocatable :: command
    integer :: status, problem
    call get_command_argument(0, program)
    command = 'out=$('//settings//' "'//trim(program)//'" '//name//' 2>&1); '// &
              'echo "$out" | grep -qE "'//wanted//'"'
    if (present(unwanted)) command = command//' && ! echo "$out" | grep -qE "'//unwanted//'"'
    status = 1
    call execute_command_line(command//' || { echo "$out"; exit 1; }', exitstat=status, cmdstat=problem)
    call check(status == 0, name//' should print '//wanted)
  end subroutine
end module
